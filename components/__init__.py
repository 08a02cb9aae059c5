"""The standard library of components, written against the public interface alone."""

from attnkit.components.batch.chiplets import Chiplets
from attnkit.components.batch.grid import Grid
from attnkit.components.batch.persistent import Persistent
from attnkit.components.mask.bands import Causal, SlidingWindow, Window
from attnkit.components.mask.block_sparse import BlockSparse
from attnkit.components.mask.tensor import TensorMask
from attnkit.components.readers.codebook import Codebook
from attnkit.components.readers.dequantise import Dequantise
from attnkit.components.readers.direct import DirectReader
from attnkit.components.readers.quantise import Quantise
from attnkit.components.readers.rotary import Rotary
from attnkit.components.routines import register_all as _register_routines
from attnkit.components.schedule.interleaved import Interleaved
from attnkit.components.schedule.prefetch import Prefetch
from attnkit.components.schedule.producer_consumer import ProducerConsumer
from attnkit.components.schedule.sequential import Sequential
from attnkit.components.schedule.staggered import Staggered
from attnkit.components.score.alibi import Alibi
from attnkit.components.score.bias import Bias
from attnkit.components.score.new_tokens import NewTokenBias
from attnkit.components.score.softcap import Softcap
from attnkit.components.stage.async_copy import AsyncCopy
from attnkit.components.stage.attention import PartitionedStage
from attnkit.components.stage.bulk_copy import BulkCopy
from attnkit.components.stage.gradient import GradientStage
from attnkit.components.stage.latent import LatentStage
from attnkit.components.stage.partitioners import PlanePartitioner, UnitPartitioner
from attnkit.components.stage.register_staged import RegisterStaged
from attnkit.components.stage.shared_weights import SharedWeightsStage
from attnkit.components.stage.signalled_copy import SignalledCopy
from attnkit.components.stage.truncating import TruncatingStage
from attnkit.components.state.normaliser import Normaliser
from attnkit.components.state.normalisers import Sigmoid, Softpick
from attnkit.components.state.softmax import Softmax
from attnkit.components.state.stick_breaking import StickBreaking
from attnkit.components.tile.matrix import MatrixTile
from attnkit.components.tile.register import RegisterTile
from attnkit.components.writers.direct import DirectWriter

__all__ = [
    "Alibi",
    "AsyncCopy",
    "Bias",
    "BlockSparse",
    "BulkCopy",
    "Causal",
    "Chiplets",
    "Codebook",
    "Dequantise",
    "DirectReader",
    "DirectWriter",
    "GradientStage",
    "Grid",
    "Interleaved",
    "LatentStage",
    "MatrixTile",
    "NewTokenBias",
    "Normaliser",
    "PartitionedStage",
    "Persistent",
    "PlanePartitioner",
    "Prefetch",
    "ProducerConsumer",
    "Quantise",
    "RegisterStaged",
    "RegisterTile",
    "Rotary",
    "Sequential",
    "SharedWeightsStage",
    "Sigmoid",
    "SignalledCopy",
    "SlidingWindow",
    "Softcap",
    "Softmax",
    "Softpick",
    "Staggered",
    "StickBreaking",
    "TensorMask",
    "TruncatingStage",
    "UnitPartitioner",
    "Window",
]

_register_routines()
