"""Routines, where the choices for each chip are made."""
