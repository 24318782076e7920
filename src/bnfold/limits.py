"""Sizes past which a model is refused at once. Each is far above what real models need."""

from bnfold.errors import InputError

NODES = 1_000_000
NESTING_DEPTH = 64
UNPACKED_ARCHIVE_BYTES = 16 << 30
KERAS_CONFIG_BYTES = 256 << 20
GENERATED_INPUT_BYTES = 1 << 30


def check(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise InputError(f"{what} is {amount:,}, above bnfold's limit of {limit:,}")
