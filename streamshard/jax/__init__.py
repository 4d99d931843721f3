"""Loading for JAX. It needs the `jax` extra."""

from streamshard.jax.loader import JaxLoader

__all__ = ["JaxLoader"]
