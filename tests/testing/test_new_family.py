"""What a new family of operators relies on, beyond what today's families use."""

import numpy as np
import pytest

from lanewise.peers import Choice
from lanewise.peers.base import Call, NotCovered, Prepared
from lanewise.peers.libraries.numpy import NumPyPeer
from lanewise.peers.library import offers
from lanewise.testing.definition.benchmark import Answer
from lanewise.testing.definition.expected import Expected


def test_an_adapter_offers_an_operator_by_its_name_alone():
    class Summing(NumPyPeer):
        @offers("total")
        def summed(self, call):
            yield Prepared(call.arrays[0].sum, np.asarray)

    peer, x = Summing(Choice()), np.arange(5)
    assert peer(Call("total", (x,))) == 10
    with pytest.raises(NotCovered, match="summed"):
        peer(Call("summed", (x,)))


def test_outputs_may_differ_in_shape():
    codes, scales = np.zeros((2, 8), np.uint8), np.ones((2, 1), np.float32)
    expected, actual = Expected((codes, scales)), (codes, np.float32([[1], [2]]))
    assert not expected.missed((codes, scales)).any()
    assert expected.missed(actual).all()
    assert expected.contrast(actual, (0, 0)) == (
        "1.0 (0x3f800000) at [1, 0] of output 2",
        "2.0 (0x40000000)",
    )
    assert Answer.exactly((codes, scales)).count_wrong(actual, is_lanewise=True) == codes.size
