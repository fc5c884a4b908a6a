"""The disposable process that owns the devices: scheduler, pages, batch, runner and sampler."""
