"""Stage attention, partitioners and stage memory."""
