"""An override of one of Lightning's names in a built-in class takes effect, or is refused."""

from typing import ClassVar

import pytest

from treadle import Callback, Trainer


class BuiltIn(Callback):
    _unsupported_overrides: ClassVar = {"_decide": "Override decide", "SUFFIX": "Pass suffix="}


class Mixin:
    def _decide(self):
        pass


def assigned():
    callback = BuiltIn()
    callback.SUFFIX = ".pt"
    return callback


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (type("Mine", (BuiltIn,), {"_decide": lambda self: None}), r"Mine\._decide .* Override decide"),
        (type("Mine", (BuiltIn,), {"SUFFIX": ".pt"}), r"Mine\.SUFFIX .* Pass suffix="),
        (type("Mine", (Mixin, BuiltIn), {"_unsupported_overrides": {}}), r"Mine\._decide .*BuiltIn"),
        (assigned, r"BuiltIn\.SUFFIX"),
    ],
)
def test_a_name_that_is_never_used_is_refused_when_the_trainer_is_made(make, message):
    Trainer(callbacks=BuiltIn())
    with pytest.raises(TypeError, match=message):
        Trainer(callbacks=make())
