"""The two forms of the gated delta rule as Mosaic GPU kernels, for Hopper and Ampere."""
