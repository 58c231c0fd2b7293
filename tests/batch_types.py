"""Samples of every type and nesting, built from a plan that Hypothesis can draw."""

import collections
import dataclasses

import numpy as np
import torch
import torch.utils.data as stock
from hypothesis import strategies as st

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    content: object
    label: str = "box"


class Tagged(torch.Tensor):
    pass


def filled(dtype, shape):
    count = int(np.prod(shape)) * dtype.itemsize
    bits = torch.randint(0, 2 if dtype is torch.bool else 100, (count,), dtype=torch.uint8)
    return torch.empty(0, dtype=dtype).set_(bits.untyped_storage(), 0, shape)


def read_only(array):
    array.flags.writeable = False
    return array


def graph(side):
    from torch_geometric.data import Data

    return Data(x=torch.randn(side + 1, side), edge_index=torch.randint(side + 1, (2, 7)), name="graph")


LEAVES = {
    "tensor": lambda side: torch.randn(side, side),
    "scalar tensor": lambda side: torch.randn(()),
    "transposed": lambda side: torch.randn(side, side + 1).t(),
    "sliced": lambda side: torch.randn(side + 2, side)[1:, ::2],
    "expanded": lambda side: torch.randn(side).expand(3, side),
    "channels last": lambda side: torch.randn(2, 3, side, side).contiguous(memory_format=torch.channels_last),
    "needs grad": lambda side: torch.randn(side, side, requires_grad=True),
    "parameter": lambda side: torch.nn.Parameter(torch.randn(side, side)),
    "subclass": lambda side: torch.randn(side, side).as_subclass(Tagged),
    "mixed dtypes": lambda side: torch.ones(side, dtype=[torch.float32, torch.float64][np.random.randint(2)]),
    "coo": lambda side: torch.randn(side, side).relu().to_sparse(),
    "csr": lambda side: torch.randn(side + 1, side + 1).relu().to_sparse_csr(),
    "array": lambda side: np.random.rand(side, side),
    "fortran array": lambda side: np.asfortranarray(np.random.randint(9, size=(side, side + 1))),
    "strided array": lambda side: np.random.rand(2, side, side).transpose(1, 0, 2)[:, :, ::2],
    "read-only array": lambda side: read_only(np.random.rand(side, side)),
    "big-endian array": lambda side: np.random.rand(side, side).astype(">f8"),
    "string array": lambda side: np.array(["a", "bc"] * side),
    "object array": lambda side: np.array([None, "a", side], dtype=object),
    "record array": lambda side: np.zeros(side * side, dtype=[("a", "i4"), ("b", "f8")]),
    "numpy scalar": lambda side: np.float16(np.random.rand()),
    "string": lambda side: "é" * side * side * 4,
    "bytes": lambda side: np.random.bytes(side * side * 4),
    "int": lambda side: np.random.randint(99),
    "float": lambda side: np.random.rand(),
    "bool": lambda side: bool(np.random.randint(2)),
    "none": lambda side: None,
    "graph": graph,
}
CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "dict": lambda parts: dict(zip("abc", parts, strict=False)),
    "ordered": lambda parts: collections.OrderedDict(zip("cba", parts, strict=False)),
    "namedtuple": lambda parts: Pair(parts[:1], parts[1:]),
    "dataclass": Box,
}
SIDES = [0, 3, 150]  # Empty, copied and leased.


class Built(stock.Dataset):
    def __init__(self, plan):
        self.plan = plan

    def __len__(self):
        return 7

    def __getitem__(self, index):
        return self.build(*self.plan)

    def build(self, name, detail):
        if isinstance(name, torch.dtype):
            return filled(name, (detail, detail))
        if name in LEAVES:
            return LEAVES[name](detail)
        return CONTAINERS[name]([self.build(*part) for part in detail])


def plans(leaves):
    return st.recursive(
        st.tuples(st.sampled_from([*leaves, torch.bfloat16, torch.complex64]), st.sampled_from(SIDES)),
        lambda inner: st.tuples(st.sampled_from(list(CONTAINERS)), st.lists(inner, max_size=3)),
        max_leaves=6,
    )
