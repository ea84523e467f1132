"""Replays the trainer's compiled step on a host that has JAX and PyTorch and no TensorFlow.

On one GPU, a step is one XLA program: gather, augmentation, forward, backward and update. `export`
writes that program, and `run` compiles it with JAX's XLA and times it beside the same step in
PyTorch. The figures leave out TensorFlow's loop and its wait after each call. Only `export`
imports TensorFlow. docs/gpu-benchmark.md has the commands, and these try it on a CPU:

    python -m benchmarks.replay.export runs/tiny.npz --dataset fashion_sample \\
        --widths 8 --batch_size 64 --images 256 --steps 4
    python -m benchmarks.replay.run runs/tiny.npz --device cpu --peers eager

The bundle holds the program in mixed bfloat16 and in float32, with resident and with fed input. It
also has the first weights, those that TensorFlow's CPU kernels reach after one step and after two,
and the text or the first 4,096 training images. The step is traced as for a GPU. A custom call
is refused, as another host might lack it, but for cuDNN's attention under `--fused_attention`.

Every contender must first reach those weights, or nothing is timed. A weight's error is its
distance from TensorFlow's value over the distance that TensorFlow moved it. The limits in check.py
catch a wrong batch, label or augmentation in bfloat16, and in float32 also a rate that is 5% off.
PyTorch's step is held to the tighter limit in float64. For `cifar94`, that limit is measured from
TensorFlow's float64 weights.

The contenders then take turns, in 15 rounds of 64 steps after one round of warm-up. A round starts
from the first weights, and ends when the device has finished. Ratios are of medians.

    replay            the exported program; float32 is without TensorFloat-32
    resident, feed    rows gathered on the device, or on the host and copied while earlier steps run
    PyTorch eager     bfloat16 with resident data; see torch_cifar.py and torch_gpt.py
    PyTorch compiled  the same under `torch.compile`, autotuned on a GPU
    +graph            either of those, with the whole step in one CUDA graph

PyTorch does a little less than the replay. It gets its images padded and its shifts drawn in
advance, and keeps no metrics and no check for gradients that are not finite.

So that both sides can reach the same weights, `gpt` has no dropout and no warm-up, and Adam's
epsilon is 1e-12. Both its precisions are checked against TensorFlow's float32 weights, at every
17th value of a matrix.
"""
