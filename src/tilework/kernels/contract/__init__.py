"""Matrix products and convolutions: loaders, schedules of the multiplying core, an epilogue."""
