"""What can be measured. The command needs the names before it imports torch, so a suite is imported when it is run."""

import enum
from typing import Self


class Suite(enum.StrEnum):
    """A name; the function from `Settings` to rows; and the caption of their table."""

    function: str
    caption: str

    def __new__(cls, name: str, function: str, caption: str) -> Self:
        suite = str.__new__(cls, name)
        suite._value_, suite.function, suite.caption = name, f"{__package__}.{function}", caption
        return suite

    FORWARD = "forward", "throughput.forward", "{rate}"
    PORTABLE = "portable", "throughput.portable", "{rate}, forward with the sm_80 components"
    BACKWARD = "backward", "throughput.backward", "{rate}, counted as 2.5 times forward"
    MODELS = "models", "training.models", "{rate}, at the shapes of well-known models"
    SHORT = "short", "training.short", "{rate}, for short sequences"
    STATES = "states", "throughput.states", "{rate}, forward beside our softmax"
    QUERIES = "queries", "throughput.few_queries", "{rate}, forward, between decoding and prefill"
    VARIANTS = "variants", "variants.variants", "{rate}, user functions; Flex's block mask is built outside its time"
    LEARNED = "learned", "learned.learned", "microseconds, causal, with the parameters' gradients; lower is better"
    HOOKS = "hooks", "hooks.hooks", "{rate}, causal, beside our kernel with no hook"
    EXTRAS = "extras", "extras.extras", "{rate} of all scores, through the drop-in for PyTorch's attention"
    DECODE = "decode", "serving.decode", "GB/s of keys and values; an fp8 cache counts as its unquantised size"
    PREFILL = "prefill", "serving.prefill", "{rate}, causal"
    SERVING = "serving", "steps.serving", "microseconds, causal, as replayed graphs on a GPU; lower is better"
    STEPS = "steps", "steps.random_steps", "microseconds, as `serving`, for seeded mixes of decodes and chunks"
    LATENT = "latent", "latent.latent", "576/512 from shuffled pages of 64; GB/s counts each key that is seen once"
    QUANTISED = "quantised", "quantised.quantised", "{rate}, forward from codes and scales"
    SPARSE = "sparse", "variants.block_sparse", "{rate} of selected blocks; Flex's block mask is built outside its time"
    SELECTION = "selection", "selection.selection", "milliseconds, and how many times as long the other way takes"
    ROWS = "rows", "rows.rows", "milliseconds, causal; lower is better"
    GEMM = "gemm", "gemm.gemm", "{rate}, M x N x K, beside torch.matmul"
    MULTI_TOKEN = "multi-token", "multi_token.multi_token", "millions of visible scores a second, of 16 channels"
    MODEL = "model", "model.model", "tokens/s by the wall clock, in Transformers, with random weights"
    AMD = (
        "amd",
        "amd.estimates",
        "modelled, not run; shares of cycles, a workgroup's bytes, a wave's instructions a step",
    )
    LATENCY = "latency", "latency.latency", "after the process's first kernel, but for the import; lower is better"
    MEMORY = "memory", "memory.memory", "peak MiB from torch's allocator beyond inputs, outputs and gradients"
    SCALE = "scale", "scale.scale", "from each length to ten times it; memory as in `memory`, block tables included"
    SWEEP = "sweep", "sweep.sweep", "{rate}, for random workloads beside the fastest peer or else a bound, worst first"
