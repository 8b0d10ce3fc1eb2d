"""The kernels as functions of the caller's own tensors. They need no daemon.

A tensor is any object that supports DLPack, and all tensors of a call must be on one device. In
shapes, T is the number of tokens and B the number of sequences. Index tensors are int32 or int64.
A pool is [page, layer, K/V, token, head, dim], with the strides of any layout. A scale is a number,
or one float32 on the device.

A launch neither allocates nor synchronizes, and can be captured in a CUDA graph. Arguments that the
host can read are validated first, and a rejected call changes nothing. A row with an invalid index
is skipped and reported in `error_flag`. Without `error_flag`, the cpu device raises immediately,
and the cuda device raises from the first call after the kernel has run, which may be
`check_error_flag()`.
"""

from kvkeep._core import ops as _ops

check_error_flag = _ops.check_error_flag
copy_blocks = _ops.copy_blocks
copy_pages = _ops.copy_pages
gather = _ops.gather
mla_rope_append = _ops.mla_rope_append
move_rows = _ops.move_rows
rope_append = _ops.rope_append
rope_table = _ops.rope_table
transfer_blocks = _ops.transfer_blocks
zero_rows = _ops.zero_rows
