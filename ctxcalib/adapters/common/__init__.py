"""The framework-independent parts of the adapters."""
