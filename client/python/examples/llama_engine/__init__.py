"""A minimal Llama engine that shows how to integrate a kvkeep pool.

scheduler.py  Continuous batching. It sends operations to the pool and does not import PyTorch.
worker.py     The worker process. It maps the pool and runs each step, as a CUDA graph if possible.
llama.py      The model, with the fused RoPE-append kernel.
"""
