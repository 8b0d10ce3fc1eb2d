"""Pool lookup for engines that create their pool on first use."""

from kvkeep._core import Client, Error, Pool


def open_pool(client: Client, name: str, config: object, **options: object) -> Pool:
    """Returns the pool called `name`, creating it if it does not exist.

    `config` and `options` are passed to `Client.create_pool`. They are not compared with those of
    an existing pool. Several processes may call `open_pool` concurrently with the same `name`.
    """
    if name not in client.pools():
        try:
            return client.create_pool(name, config, **options)
        except Error as error:
            if error.code != "ALREADY_EXISTS":  # Another process created the pool concurrently.
                raise
    return client.pool(name)
