"""A target's job: pair it with the reference, give it the weights, and run every trial."""

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from bert_parity.fixtures.core.errors import InputError, first_line
from bert_parity.fixtures.scenarios.plans import OWN
from bert_parity.parity.core.comparison import relative_error
from bert_parity.parity.core.tensors import BACKWARD, NO_LAYER, ROUNDED, Key
from bert_parity.parity.core.trace import Header, Trace, TraceWriter, sample_of
from bert_parity.parity.generic.arguments import MASK
from bert_parity.parity.generic.building import built
from bert_parity.parity.generic.outputs import pair_outputs
from bert_parity.parity.generic.pairing import Pairing, Side, pairings
from bert_parity.parity.generic.parameters import Link, Piece, carried, kind_of
from bert_parity.parity.generic.programs import ProgramSubject
from bert_parity.parity.generic.subject import ModuleSubject, Subject, Wanted, shown
from bert_parity.parity.generic.survey import ROUNDED_STATE, STATE, Survey, case_of, named
from bert_parity.parity.generic.trials import Trial
from bert_parity.parity.generic.watching import Watcher
from bert_parity.parity.runners.heartbeat import announce
from bert_parity.parity.runners.scenarios import is_device_fault
from bert_parity.parity.runners.shipped.program import Graph
from bert_parity.parity.runners.shipped.stored import differing
from bert_parity.parity.runners.spec import Job, Target

_SETTLED = 1e-5  # An output this near the reference's ends the search for a pairing.
_BETTER = 0.7  # A less likely pairing must bring the outputs this much nearer.
_MOST_TRIED, _SEARCH_BUDGET = 128, 2**28  # Pairings, and their number times the parameters.


@dataclass
class Account:
    """What a target's trace says besides its tensors.

    Attributes:
        links: For each pair of parameters: `reference`, `target`, `paired_by`, `transposed`, `ambiguous`.
        shared: By the reference's name, all the names of the target's tensors that have those values.
        unplaced, unused: The parameters that only the target has, and only the reference.
        needed: Those of `unplaced` that got a gradient.
        overwritten: Its buffers that held something else than the reference's.
        outputs: The reference's name for each of its own, and `extra_outputs`, those that have none.
        misshapen: One of its outputs has another shape than the reference's in that place.
        fixed_batch: The only size of batch that it takes.
        unstored: The reference's parameters that a shipped file does not hold as they are.
        answered, refused: The trials that it ran, and those on which it raised, with the message.
    """

    stirred: bool = False
    is_module: bool = False
    convention: str | None = None
    links: list[dict[str, Any]] = field(default_factory=list)
    shared: dict[str, list[str]] = field(default_factory=dict)
    unplaced: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    needed: list[str] = field(default_factory=list)
    overwritten: list[str] = field(default_factory=list)
    outputs: dict[str, str] = field(default_factory=dict)
    misshapen: bool = False
    extra_outputs: list[str] = field(default_factory=list)
    fixed_batch: int | None = None
    unstored: list[str] = field(default_factory=list)
    answered: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)
    calls: dict[str, list[dict[str, Any]]] = field(default_factory=dict)


def record(target: Target, _: object, job: Job, writer: TraceWriter, header: Header) -> None:
    assert job.feeds is not None
    with closing(Trace(job.feeds)) as trace:
        recording = _Recording(target, job, Survey(trace, job.settings), writer)
        recording.run(header)
    header.details = asdict(recording.account)


class _Recording:
    def __init__(self, target: Target, job: Job, survey: Survey, writer: TraceWriter) -> None:
        self._target, self._job, self._survey, self._writer = target, job, survey, writer
        self._settings, self._placing = job.settings, job.options["placing"]  # A trial's name, or None.
        self._pairing, self._wanted = Pairing([]), dict[str, Wanted]()
        self._roundings: dict[str, np.ndarray] = {}  # A quantised model's weights, by the reference's names.
        self.account = Account()

    def run(self, header: Header) -> None:
        account = self.account
        with self._built() as model:
            model.describe(header)
            if model.quantisation:
                header.quantisation = asdict(model.quantisation)
            if model.quantisation or isinstance(model, ProgramSubject):
                header.forward_only, self._settings = True, replace(self._settings, keep_weights=True)
            if isinstance(model, ProgramSubject):
                self._run_program(model)
                return
            assert isinstance(model, ModuleSubject)
            account.is_module = True
            account.stirred = self._survey.facts.stirred and not self._settings.keep_weights
            candidates = self._candidates(model)
        del model
        self._choose(candidates)
        trials = self._survey.trials(account.stirred, not header.forward_only, self._placing)
        for stirred, group in itertools.groupby(trials, lambda trial: trial.stirred):
            with self._loaded(self._pairing, stirred) as loaded:
                self._run_trials(loaded, list(group))
                if stirred:  # A model that the user holds is left with the reference's own weights.
                    self._load(loaded, self._pairing, False)
                elif self._settings.keep_weights:
                    self._record_weights(loaded)
                    self._record_rounding(loaded)

    def _run_program(self, model: ProgramSubject) -> None:
        survey, account = self._survey, self.account
        if model.quantisation:
            self._roundings = model.unround(survey.learned())
        account.fixed_batch = model.fixed_batch
        self._pair_outputs(model.outputs(survey.batch))
        self._run_trials(model, survey.trials(False, False))
        self._record_rounding(model)
        if isinstance(model.program, Graph):
            found = differing(model.program.constants, survey.learned(), self._settings.precision)
            account.shared = {name: slot.names for name, slot in survey.slots.items()}
            account.unstored = found.missing
            for name, array in found.altered.items():
                self._writer.write(STATE, named(name), array)

    def _record_rounding(self, model: Subject) -> None:
        """The check's own batch as a quantised model runs it for its users."""
        if not model.quantisation:
            return
        for name, array in self._roundings.items():
            self._writer.write(ROUNDED_STATE, named(name), array)
        with model.rounding():
            outputs = model.outputs(self._survey.batch)
        for key, array in shown(outputs, self._wanted, self._survey.batch).items():
            self._writer.write(case_of(ROUNDED), key, array)

    @contextmanager
    def _built(self) -> Iterator[Subject]:
        with built(self._target, self._job, self._settings.dtype) as model:
            if isinstance(model, ModuleSubject):
                model.convert()
            model.convention = self.account.convention = self._convention(model)
            yield model

    @contextmanager
    def _loaded(self, pairing: Pairing, stirred: bool) -> Iterator[ModuleSubject]:
        with self._built() as model:
            assert isinstance(model, ModuleSubject)
            self._load(model, pairing, stirred)
            yield model

    def _load(self, model: ModuleSubject, pairing: Pairing, stirred: bool) -> None:
        weights = carried(pairing.links, partial(self._survey.weight, stir=stirred), to_target=True)
        if model.quantisation:
            roundings = model.unround(dict(weights))
            links = [link for link in pairing.links if link.target.slot.name in roundings]
            self._roundings = dict(carried(links, roundings.__getitem__, to_target=False))
        elif not self._settings.keep_weights:
            model.load(weights)

    def _convention(self, model: Subject) -> str | None:
        """It is never found by trial, which would forgive a port that reads its mask the wrong way."""
        batch, own = self._survey.batch, model.arguments.for_role(MASK)
        if batch.mask_name is None:
            return None
        if self._settings.mask != "auto":
            return self._settings.mask
        if own is None or own == batch.mask_name:
            return batch.convention
        if "key_padding" in own:
            return "padding"
        if isinstance(model, ModuleSubject) and model.framework.is_stock(model.module):
            return (model.framework.stock_call(model.module) or [batch.convention])[0]
        return "keep" if own == MASK else batch.convention

    def _candidates(self, model: ModuleSubject) -> list[Pairing]:
        survey, mapping = self._survey, self._settings.mapping or {}
        same = partial(self._same_values, model) if self._settings.keep_weights else None
        theirs = Side(survey.framework, survey.facts.slots, survey.facts.calls)
        ours = Side(model.framework.name, model.slots)
        first = next(pairings(theirs, ours, mapping, same))
        self.account.overwritten = [
            link.target.name
            for link in ([] if same else first.links)
            if not link.reference.slot.learned and kind_of(link.target.name) == "weight"
            if link.target.slot.size > 1 and self._same_values(model, link.reference, link.target) is None
        ]
        if any(link.how == "order" for link in first.links):
            model.watch = watcher = Watcher(model.framework, model.module)
            model.outputs(survey.batch)
            ours = replace(ours, calls=[call.path for call in watcher.calls])
        most = 1 if same else min(_MOST_TRIED, max(4, _SEARCH_BUDGET // max(survey.parameters, 1)))
        return list(itertools.islice(pairings(theirs, ours, mapping, same), most))

    def _same_values(self, model: ModuleSubject, theirs: Piece, ours: Piece) -> bool | None:
        wanted = np.asarray(self._survey.weight(theirs.slot.name, False)[theirs.index])
        held = np.asarray(model.read(ours.slot.name)[ours.index])
        for transposed, array in ((False, held), (True, held.T)):
            if relative_error(array, wanted) <= 2 * self._settings.precision.unit_roundoff:
                return transposed
        return None

    def _choose(self, candidates: list[Pairing]) -> None:
        """The likeliest pairing, unless another brings the outputs much nearer to the reference's."""
        best = math.inf
        for pairing in candidates:
            announce("pairing the parameters")
            with self._loaded(pairing, self.account.stirred) as model:
                outputs = model.outputs(self._survey.batch)
            if pairing is candidates[0]:
                self._pair_outputs(outputs)
            expected, found = self._survey.returned(), shown(outputs, self._wanted, self._survey.batch)
            gap = max(
                (relative_error(array, expected[key.name]) for key, array in found.items()), default=math.inf
            )
            if pairing is candidates[0] or gap < _BETTER * best:
                best, self._pairing = gap, pairing
            if best <= _SETTLED:
                break
        self._account_for(self._pairing)

    def _account_for(self, pairing: Pairing) -> None:
        account, ambiguous = self.account, {*pairing.ambiguous, *pairing.doubtful}
        for link in pairing.links:
            account.shared.setdefault(link.reference.slot.name, []).extend(link.target.slot.names)
            account.links.append(
                {
                    "reference": str(link.reference),
                    "target": str(link.target),
                    "paired_by": link.how,
                    "transposed": link.transposed,
                    "ambiguous": link in ambiguous,
                }
            )
        account.unplaced, account.unused = ([*map(str, each)] for each in (pairing.unplaced, pairing.unused))

    def _pair_outputs(self, outputs: Mapping[str, np.ndarray]) -> None:
        batch = self._survey.batch
        own = {
            name: Wanted(name, batch.sighting(array.shape)) for name, array in outputs.items() if array.size
        }
        arrays = {key.name: array for key, array in shown(outputs, own, batch).items()}
        self.account.outputs = paired = pair_outputs(arrays, self._survey.returned())
        self.account.extra_outputs = [name for name in own if name not in paired]
        shapes = self._survey.facts.outputs
        self.account.misshapen = any(arrays[name].size != math.prod(shapes[paired[name]]) for name in paired)
        self._wanted = {name: replace(own[name], name=theirs) for name, theirs in paired.items()}
        if not own:
            raise InputError("It returns no tensor. Return what the reference returns.")

    def _run_trials(self, model: Subject, trials: list[Trial]) -> None:
        for trial in filter(model.takes, trials):
            announce(f"scenario {trial.name}")
            try:
                self._perform(model, trial)
                self.account.answered.append(trial.name)
            except Exception as error:
                if trial.scenario == OWN or is_device_fault(error):
                    raise
                self.account.refused[trial.name] = f"{type(error).__name__}: {first_line(error)}"

    def _perform(self, model: Subject, trial: Trial) -> None:
        case, watcher = case_of(trial.name), None
        if isinstance(model, ModuleSubject):
            if self._placing and trial.call.accumulated:  # A module's gradients are recorded in one piece.
                trial = replace(trial, call=replace(trial.call, accumulated=False))
            if self._placing or trial.scenario == OWN:
                put = partial(self._writer.write, case_of(trial.name, inner=True))
                watcher = Watcher(model.framework, model.module, put, gradients=bool(self._placing))
            model.watch = watcher or ModuleSubject.watch
        for key, array in model.perform(trial, self._wanted, self._settings.seed).items():
            self._writer.write(case, key, array)
        if watcher:
            watcher.finish()
            self.account.calls[trial.name] = [asdict(call) for call in watcher.calls]
        if isinstance(model, ModuleSubject):
            model.watch = ModuleSubject.watch
        if isinstance(model, ModuleSubject) and trial.backward:
            links = [link for link in self._pairing.links if link.reference.slot.trainable]
            for name, gradient in carried(links, model.gradient, to_target=False):
                kept = gradient if trial.scenario == OWN else sample_of(gradient)
                self._writer.write(case, Key(NO_LAYER, BACKWARD, name), kept)
            if trial.scenario == OWN:
                pieces = self._pairing.unplaced
                self.account.needed = [
                    str(item) for item in pieces if model.gradient(item.slot.name)[item.index].any()
                ]

    def _record_weights(self, model: ModuleSubject) -> None:
        links = [link for link in self._pairing.links if _holds_weights(link)]
        for name, array in carried(links, model.read, to_target=False):
            self._writer.write(STATE, named(name), array)


def _holds_weights(link: Link) -> bool:
    return link.reference.slot.learned or kind_of(link.reference.name) != "weight"
