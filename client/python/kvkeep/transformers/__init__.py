"""Stores the keys and values of a transformers model in a pool. The entry point is `attach`."""

# Each module imports only modules on later lines:
#   adapter
#   wrappers
#   generate, generate_batch
#   generation
#   forward
#   local_cache, attachment
#   probe
#   inputs, runner
#   cache
#   connection, rows, sequence_owner
#   compatibility, fingerprint, layers
#   backoff, code_digest, masks, rope
#   attention_functions, misses
from kvkeep.transformers.adapter import Adapter, attach
from kvkeep.transformers.cache import PoolCache

__all__ = ["Adapter", "PoolCache", "attach"]
