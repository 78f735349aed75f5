"""Process-level support: numerics, garbage collection, progress bars, input limits and weight fingerprints."""
