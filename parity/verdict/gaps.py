"""What a check did not check."""

from collections.abc import Iterator

from bert_parity.fixtures.core.errors import some_of
from bert_parity.fixtures.model.architecture import Architecture
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.plans import DEFAULT, split_names
from bert_parity.fixtures.scenarios.suite import Suite
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.tensors import BACKWARD, CHAIN, FORWARD, ISOLATED, Key, shown_as
from bert_parity.parity.core.trace import Header
from bert_parity.parity.verdict.judge import Judgement

# Known faults that are smaller than a dtype's own rounding. A test holds this to what `blind-spots` finds.
BLIND = {
    "float32": (),
    "float16": ("gelu-variant", "reduced-precision"),
    "bfloat16": ("gelu-variant", "reduced-precision"),
    "float8": ("gelu-variant", "reduced-precision", "bias-missing"),
}

# With an allowance this large a share of the tensor itself, only gross faults would show.
_LOOSE = 0.5


def of_check(fixture: Fixture, settings: Settings, suite: Suite) -> list[str]:
    batches = [fixture, *(scenario.fixture for scenario in suite.scenarios)]
    notes, longest = list(suite.notes), max(batch.lengths.max() for batch in batches)
    if unpadded := all(batch.mask[batch.lengths > 0].all() for batch in batches):
        notes.append("the mask, since no sequence has padding; give sequences of different lengths")
    if longest < 2:
        notes.append("attention's scores, since no sequence has two tokens")
    if (local := fixture.architecture.local) and local.layers and longest <= local.window + 1:
        notes.append(f"the sliding window, since no sequence has over {local.window + 1} tokens")
    if blind := BLIND[settings.dtype]:
        notes.append(
            f"faults that hide in {settings.dtype}'s rounding: {', '.join(blind)}; use --dtype float32"
        )
    if settings.precision.scaled_operands and settings.scenarios == DEFAULT:
        notes.append("extreme values, which saturate a scale from earlier calls; --scenarios all adds them")
    if settings.overrides_allowance:
        notes.append("faults within the given tolerance; `bert-parity blind-spots` lists them")
    skipped = ["padded rows"]
    skipped += [] if settings.dropout else ["dropout"]
    skipped += ["gradients"] if settings.forward_only else []
    if not settings.forward_only and not any(batch.call.no_gradients for batch in batches):
        skipped += ["no-gradient paths"]
    skipped += [f"lengths over {longest}"]
    if not unpadded and all((batch.mask[:, 1:] <= batch.mask[:, :-1]).all() for batch in batches):
        skipped += ["left padding", "holes in a mask"]
    differentiated = [fixture, *(scenario.fixture for scenario in suite.scenarios if scenario.backward)]
    if not settings.forward_only and (most := max(batch.lengths.max() for batch in differentiated)) < longest:
        skipped += [f"gradients of lengths over {most}"]
    if settings.skip_scenarios:
        notes.append(f"the scenarios that were skipped: {', '.join(split_names(settings.skip_scenarios))}")
    return [*notes, ", ".join(skipped)]


def of_target(header: Header, judgement: Judgement, fixture: Fixture, settings: Settings) -> list[str]:
    notes, depth = list(header.not_checked), fixture.config.num_hidden_layers
    inner = _inner_tensors(fixture.architecture.at(depth - 1))
    if header.forward_only and not settings.forward_only:
        notes.append("gradients, since it was recorded without them")
    seen = {item.key.name for item in judgement.comparisons if item.key.direction == FORWARD}
    if unseen := [name for name in inner if name not in seen]:
        what = "the tensors inside its layers" if unseen == inner else ", ".join(unseen)
        notes.append(f"{what}, which no module shows")
    alone = {item.key.layer for item in judgement.comparisons if item.case == ISOLATED}
    if depth > 1 and (bound := [str(layer) for layer in range(depth) if layer not in alone]):
        notes.append(f"layer {some_of(bound)} apart from the others")
    notes += _of_outer(header, judgement) if header.embedded else []
    tight = {
        item.key for item in judgement.comparisons if (item.allowance.rms or 0) <= _LOOSE * item.magnitude
    }
    loose = {item.key for item in judgement.comparisons if item.key.name != "key.bias"} - tight
    if loose:
        first = min(loose, key=lambda key: key.order)
        notes.append(f"small faults in {len(loose)} tensors that are mostly rounding error, such as {first}")
    return notes


def _inner_tensors(architecture: Architecture) -> list[str]:
    last = architecture.feed_forward.output  # It is the layer's output.
    return [name for name in architecture.forward_order[1:-1] if shown_as(name) == name and name != last]


def _of_outer(header: Header, judgement: Judgement) -> Iterator[str]:
    compared = {(item.key.name.partition(".")[0], item.key.direction) for item in judgement.comparisons}
    for end in ("embeddings", "pooler") if header.embedded.get("pooler") else ("embeddings",):
        if (end, FORWARD) not in compared:
            yield f"{end}.output, which it or the reference does not show"
        elif (end, BACKWARD) not in compared and not header.forward_only:
            yield f"the gradients of the {end}"


def essential(header: Header, judgement: Judgement, depth: int) -> str | None:
    """What a pass cannot do without, if it is missing."""
    compared = {item.key for item in judgement.comparisons if item.case == CHAIN}
    if Key(depth - 1, FORWARD, "encoder.output") not in compared:
        return "the encoder's output"
    if not header.forward_only and Key(0, BACKWARD, "encoder.input") not in compared:
        return "the input's gradient"
    return None
