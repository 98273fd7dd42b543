"""What every target's kernels are written with."""
