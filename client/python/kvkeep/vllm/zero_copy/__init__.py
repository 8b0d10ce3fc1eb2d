"""Makes a pool the KV cache of vLLM: each block id is the index of a leased page.

vLLM keeps its own managers for full, sliding and recurrent layers. `kvkeep.vllm.plugin` is the
entry point, and `kvkeep.PageLease` does the bookkeeping of pages, keys and fences.
"""

# Each module imports only modules on later lines. Modules marked with * do not import vLLM.
#   startup                     Runs in the engine core while it creates the KV cache.
#   scheduler, worker           Subclass vLLM's scheduler and its ranks.
#   cache_manager
#   block_pool
#   page_keys, pool_selection*, engine_config
#   compatibility, settings*
