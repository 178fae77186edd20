"""Finds the pictures that are copies of each other."""

from raydebias.config.sections import DataSpec
from raydebias.data.decoding import fact_store
from raydebias.data.pictures import Framing


def find_copies(keys: list[bytes], framing: Framing, spec: DataSpec) -> list[bytes]:
    """For each decoded picture, a name that its copies share and no other picture has."""
    return fact_store(framing).get(keys)["pixels"].tolist()
