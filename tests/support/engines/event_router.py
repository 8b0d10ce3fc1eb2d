"""A subscriber that decodes the events of a pool with vLLM's own classes."""

import itertools
import time

from support.prefixes import PAGE_TOKENS


class Router:
    """Indexes pages by their tokens, and asserts the protocol rules of llm-d and Dynamo."""

    def __init__(self, spec, bind=False, page_tokens=PAGE_TOKENS):
        import msgspec
        import zmq
        from vllm.distributed.kv_events import KVEventBatch

        self.spec, self.decode = spec, msgspec.msgpack.Decoder(KVEventBatch).decode
        self.page_tokens = page_tokens
        self.context = zmq.Context()
        self.context.linger, self.context.rcvtimeo = 0, 60_000
        self.live_socket = self.context.socket(zmq.SUB)
        self.live_socket.subscribe("kv@")
        (self.live_socket.bind if bind else self.live_socket.connect)(spec["endpoint"].lstrip("@"))
        self.prefixes, self.stored_blocks, self.batches, self.next_number = {}, set(), [], 0

    def request_replay(self):
        import zmq

        with self.context.socket(zmq.DEALER) as dealer:
            dealer.connect(self.spec["replay_endpoint"])
            dealer.send_multipart([b"", self.next_number.to_bytes(8, "big")])
            while (frames := dealer.recv_multipart()) != [b"", b"", b"\xff" * 8, b""]:
                assert frames[0] == b"" and int.from_bytes(frames[2], "big") == self.next_number
                self.handle_message(*frames[1:])

    def handle_message(self, topic, number, payload):
        assert topic == b"kv@pod-0@llama" and len(number) == 8
        self.next_number = int.from_bytes(number, "big") + 1
        self.batches.append(batch := self.decode(payload))
        assert abs(batch.ts - time.time()) < 600
        handlers = {
            "AllBlocksCleared": self.handle_all_blocks_cleared,
            "BlockRemoved": self.handle_block_removed,
            "BlockStored": self.handle_block_stored,
        }
        for event in batch.events:
            handlers[type(event).__name__](event)

    def handle_all_blocks_cleared(self, event):
        self.stored_blocks.clear()

    def handle_block_removed(self, event):
        for block in event.block_hashes:  # Routers ignore the removal of an unknown block.
            self.stored_blocks.discard((block, event.medium))

    def handle_block_stored(self, event):
        assert event.block_size == self.page_tokens and len(
            event.token_ids
        ) == self.page_tokens * len(event.block_hashes)
        parent = event.parent_block_hash
        assert parent is None or any(block == parent for block, _ in self.stored_blocks)
        for i, block in enumerate(event.block_hashes):
            tokens = self.prefixes.get(parent, ()) + tuple(
                event.token_ids[: (i + 1) * self.page_tokens]
            )
            assert block != 0 and self.prefixes.setdefault(block, tokens) == tokens
            assert (block, event.medium) not in self.stored_blocks
            self.stored_blocks.add((block, event.medium))

    def count_pages(self, tokens, medium="GPU"):
        """Receives pending events, and returns the prompt's leading pages that are in `medium`."""
        while self.live_socket.poll(0):
            frames = self.live_socket.recv_multipart()
            number = int.from_bytes(frames[1], "big")
            if "replay_endpoint" not in self.spec or number == self.next_number:
                self.handle_message(*frames)
        if "replay_endpoint" in self.spec:
            self.request_replay()
        known = {
            self.prefixes[block]
            for block, block_medium in self.stored_blocks
            if block_medium == medium
        }
        return next(
            i for i in itertools.count() if tuple(tokens[: (i + 1) * self.page_tokens]) not in known
        )

    def list_stored_events(self):
        events = [event for batch in self.batches for event in batch.events]
        return [event for event in events if type(event).__name__ == "BlockStored"]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.context.destroy()


def make_stream_spec(directory):
    """Returns the `events` option of a pool that publishes all scopes to a `Router`."""
    endpoint = f"ipc://{directory}/{time.monotonic_ns()}"
    return {"endpoint": endpoint, "engine": "pod-0", "model": "llama", "scope": "*"}
