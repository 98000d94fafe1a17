"""Every family of causal LM exports the model that was trained, or is refused before training."""

from pathlib import Path

import pytest

from template.errors import WaggleError
from tests.workbench.families import FAMILIES, assert_exports_what_was_trained, save_tiny, tuned

pytestmark = pytest.mark.filterwarnings("ignore")
REFUSED = {
    "rwkv": "rescales its weights",
    "prophetnet": "does not take one vector a token",
    **dict.fromkeys(["zamba", "zamba2"], "share their weights"),
    "reformer": "No gradient reaches an adapter",
    **dict.fromkeys(["cpmant", "xlm", "xlnet"], "sees the tokens that it should predict"),
    **dict.fromkeys(["falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"], "incompatible with Mamba"),
}


@pytest.mark.parametrize(
    ("family", "note"),
    [
        ("lfm2", "each document as a row of its own"),  # convolutions
        ("bamba", "each document as a row of its own"),  # recurrence, and an infinite value in its config
        ("bloom", "each document as a row of its own"),  # it ignores positions
        (
            "llama4_text",
            "does not reach fused experts, so these stay frozen: experts.down_proj",
        ),  # its router is a linear layer
    ],
)
def test_an_awkward_family(pretrained, caplog, family, note):
    caplog.set_level("INFO")
    save_tiny(family, pretrained, base := Path("base").absolute())
    assert_exports_what_was_trained(tuned(base))
    assert note in caplog.text


def test_fused_experts_that_peft_knows_are_adapted(pretrained, caplog):
    save_tiny("mixtral", pretrained, base := Path("base").absolute())
    saved = tuned(base)
    assert any("experts" in name for name in saved.learner.parameters) and "stay frozen" not in caplog.text
    assert_exports_what_was_trained(saved)


@pytest.mark.parametrize("family", REFUSED)
def test_a_family_that_would_train_wrongly_is_refused_with_the_reason(pretrained, family):
    save_tiny(family, pretrained, base := Path("base").absolute())
    with pytest.raises(WaggleError, match=REFUSED[family]):
        tuned(base)
    assert not list(Path().glob("run/checkpoints/*"))


@pytest.mark.long
@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in REFUSED])
def test_every_other_family(pretrained, family):
    try:
        save_tiny(family, pretrained, base := Path("base").absolute())
    except Exception as error:  # noqa: BLE001 - each family refuses the sizes in its own way
        pytest.skip(f"transformers does not build it tiny: {error}")
    assert_exports_what_was_trained(tuned(base))
