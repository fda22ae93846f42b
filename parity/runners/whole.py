"""Running a model that starts at token ids, and recording its embeddings and its pooler."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bert_parity.fixtures.core.errors import InputError, first_line
from bert_parity.fixtures.model.families import FAMILIES, ROBERTA
from bert_parity.fixtures.naming.parameter_map import ParameterMap
from bert_parity.parity.core.outer_inputs import TOKEN_TYPES, embedding_upstream, pooler_upstream, token_types
from bert_parity.parity.core.probes import with_embeddings
from bert_parity.parity.core.tensors import BACKWARD, CHAIN, EMBEDDINGS, FORWARD, SEGMENTED, UNTYPED, Key
from bert_parity.parity.runners import calling
from bert_parity.parity.runners.caller import given_tensor
from bert_parity.parity.runners.framework import Framework, Module, Tensor
from bert_parity.parity.runners.interception import intercepted
from bert_parity.parity.runners.pieces import Pieces
from bert_parity.parity.runners.rows import Arrangements
from bert_parity.parity.runners.run import Run

_EMBEDDED = Key(EMBEDDINGS, FORWARD, "embeddings.output")
# As in the names of their classes.
_ROBERTAS = "|".join(name.replace("-", "") for name, family in FAMILIES.items() if family is ROBERTA)


class _Enough(BaseException):
    """Ends a call once its embeddings are known, past any handler in the model."""


class WholeModel:
    """One run of a model with embeddings.

    Attributes:
        embedded, not_checked: For the trace's header, once it has been called.
    """

    def __init__(
        self, framework: Framework, modules: Mapping[str, Module], names: ParameterMap, run: Run
    ) -> None:
        self._framework, self._modules, self._names, self._run = framework, modules, names, run
        self._whole = with_embeddings(run.fixture)
        self._generated = self._whole is not run.fixture or run.scenario.generated
        self._arguments = calling.TokenArguments(modules[""])
        self.embedded: dict[str, bool] = {}
        self.not_checked: list[str] = []

    def __call__(self, hidden: Tensor, mask: Tensor) -> Any:
        """The embeddings' output is recorded and then replaced: every target's encoder starts alike."""
        with self._embeddings_replaced(self._run, hidden):
            result = self._call(mask, token_types(self._whole, CHAIN))
        self.embedded = {
            "token_type": self._should_add_token_types(),
            "token_type_ids": self._arguments.takes("token_type_ids"),
            "given_positions": self._counts_like_roberta() or self._run.scenario.call.given_positions,
            "pooler": self._record_pooler(result),
        }
        if self._may_be_roberta():
            self.not_checked.append("how the model counts positions; give a RoBERTa --checkpoint")
        if self._run.case == CHAIN:
            self._try_other_token_types(mask)
        return result

    def differentiate(self, mask: Tensor, embedded: Mapping[str, bool]) -> None:
        """Another call, after which the embeddings and the pooler hold their gradients."""
        framework, run = self._framework, self._run
        hidden = framework.tensor(run.given(run.fixture.hidden_states), differentiable=True)
        with self._embeddings_replaced(replace(run, case=None), hidden.clone()) as pieces:
            result = self._call(mask, token_types(self._whole, CHAIN))
        upstream = embedding_upstream(self._whole, embedded).reshape(run.fixture.mask.size, -1)
        for rows, output in pieces:
            self._send(output, upstream[rows])
        run.differentiated.add(EMBEDDINGS)
        if embedded["pooler"]:
            self._differentiate_pooler(result, hidden)
            run.differentiated.add(run.depth)

    def _differentiate_pooler(self, result: Any, hidden: Tensor) -> None:
        framework, run, arrived = self._framework, self._run, []
        mask, shape = run.fixture.mask, run.fixture.hidden_states.shape
        output = calling.hidden_output(framework, result, shape, int(mask.sum()))
        if framework.is_differentiable(output):
            output.register_hook(lambda gradient: arrived.append(framework.array(gradient)))
        self._send(calling.pooled_output(framework, result, shape), pooler_upstream(self._whole))
        if not arrived and hidden.grad is not None:
            self.not_checked.append("the gradient of the pooler's input, which is not the returned output")
            return
        gradient = arrived[0] if arrived else run.given(np.zeros(shape, np.float32))
        arrangement = Arrangements(mask).of(gradient.shape)
        assert arrangement is not None
        run.put(Key(run.depth, BACKWARD, "pooler.input"), arrangement.real(gradient))

    def _send(self, output: Tensor, gradient: np.ndarray) -> None:
        framework = self._framework
        if framework.is_differentiable(output):
            like = framework.array(output)
            given = self._run.given(gradient).astype(like.dtype).reshape(like.shape)
            framework.backward([output], [framework.tensor(given)])

    def _call(self, mask: Tensor, types: np.ndarray | None) -> Any:
        tokens = self._whole.tokens
        assert tokens is not None
        arrays = {"input_ids": tokens.input_ids, "token_type_ids": types}
        asked = self._run.scenario.call.given_positions
        if asked or self._arguments.needs("position_ids") or self._counts_like_roberta():
            arrays["position_ids"] = tokens.position_ids
        inputs = {
            name: given_tensor(self._framework, self._run, name, ids)
            for name, ids in arrays.items()
            if ids is not None
        }
        return self._arguments.call(inputs | {"attention_mask": mask})

    def _counts_like_roberta(self) -> bool:
        """Whether it must be given positions: its own are rightly not BERT's, which generated ids follow."""
        return self._arguments.takes("position_ids") and self._may_be_roberta()

    def _may_be_roberta(self) -> bool:
        if self._whole.architecture.positions_skip_padding:
            return False
        if not self._generated or self._run.job.variant:
            return False
        table = self._modules.get(self._names.module_path(None, "embeddings.position") or "")
        return getattr(table, "padding_idx", None) is not None or self._is_named(_ROBERTAS)

    def _should_add_token_types(self) -> bool:
        if self._has("embeddings.token_type"):
            return True
        # Generated weights have the table, whichever model they are for.
        distilled = self._names.scheme == "distilbert" or self._is_named("distil")
        return TOKEN_TYPES in self._whole.outer_weights and not (self._generated and distilled)

    def _record_pooler(self, result: Any) -> bool:
        run, framework = self._run, self._framework
        mask, shape = run.fixture.mask, run.fixture.hidden_states.shape
        if not self._has("pooler"):
            return False
        if (pooled := calling.pooled_output(framework, result, shape)) is None:
            self.not_checked.append("the pooler, since the model returns no [B, H] tensor for it")
            return False
        if not mask[:, 0].any():
            self.not_checked.append("the pooler, since every sequence starts with padding")
            return False
        if run.feeds is None:
            rows = framework.array(pooled).reshape(len(mask), -1)[mask[:, 0] == 1]
            run.put(Key(run.depth, FORWARD, "pooler.output"), rows)
        return True

    def _try_other_token_types(self, mask: Tensor) -> None:
        """One batch cannot show both what the model does with token types, and what it does without."""
        if not self._has("embeddings.token_type"):
            return
        segments = token_types(self._whole, SEGMENTED)
        if not self._arguments.takes("token_type_ids"):
            if segments.any():
                self.not_checked.append("token types other than 0, since forward names no token_type_ids")
            return
        if segments.any() and not token_types(self._whole, CHAIN)[self._whole.mask == 1].any():
            self._embed(SEGMENTED, mask, segments)
        if not self._arguments.needs("token_type_ids"):
            try:
                self._embed(UNTYPED, mask, None)
            except Exception as error:
                self.not_checked.append(f"a call without token types, which raised: {first_line(error)}")

    def _embed(self, case: str, mask: Tensor, types: np.ndarray | None) -> None:
        with contextlib.suppress(_Enough), self._embeddings_replaced(replace(self._run, case=case), None):
            self._call(mask, types)

    @contextlib.contextmanager
    def _embeddings_replaced(
        self, run: Run, hidden: Tensor | None
    ) -> Iterator[list[tuple[np.ndarray, Tensor]]]:
        """Gives each piece of the model's own, with its rows. With no `hidden`, the call ends after them."""
        assert self._whole.tokens is not None
        framework, mask, width = self._framework, run.fixture.mask, run.fixture.config.hidden_size
        places, pieces = Pieces(self._whole.tokens.input_ids, mask), list[tuple[np.ndarray, Tensor]]()

        def around(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            embedded = call(*args, **kwargs)
            if not framework.is_tensor(embedded) or tuple(embedded.shape[-1:]) != (width,):
                return embedded
            shape, first = tuple(embedded.shape[:-1]), args[0] if args else kwargs.get("input_ids")
            has_ids = first is not None and framework.is_tensor(first) and tuple(first.shape) == shape
            if (rows := places.place(shape, framework.array(first) if has_ids else None)) is None:
                return embedded
            if shape == mask.shape:
                pieces.clear()
            pieces.append((rows, embedded))
            if places.is_complete:
                arrays = [framework.array(piece) for _, piece in pieces]
                joined = np.empty((mask.size, width), arrays[0].dtype)
                for (at, _), array in zip(pieces, arrays, strict=True):
                    joined[at] = array
                run.put(_EMBEDDED, joined[mask.ravel() == 1])
            if hidden is None and places.is_complete:
                raise _Enough
            if hidden is None or shape == mask.shape:
                return embedded if hidden is None else hidden
            return hidden.reshape([-1, width])[framework.tensor(np.ascontiguousarray(rows))]

        path = self._embeddings_path()
        with intercepted(framework, self._modules[path], around) if path else contextlib.nullcontext():
            yield pieces
        if not places.is_complete:
            raise InputError(
                "No module of the model returned its embeddings as [B, S, H]. "
                "Give the embeddings a module of their own that is not compiled, or check the encoder alone."
            )

    def _embeddings_path(self) -> str | None:
        """The module that holds the tables and every later step. Failing that, the last step's."""
        word, norm, projection = (
            self._names.module_path(None, f"embeddings.{name}") for name in ("word", "norm", "projection")
        )
        holder, last = (word or "").rpartition(".")[0], projection or norm
        paths = (holder, last) if last is None or last.startswith(f"{holder}.") else (last,)
        return next((path for path in paths if path and _has_forward(self._modules[path])), None)

    def _has(self, module: str) -> bool:
        return self._names.module_path(None, module) is not None

    def _is_named(self, pattern: str) -> bool:
        return any(re.search(pattern, type(item).__name__.lower()) for item in self._modules.values())


def _has_forward(module: Module) -> bool:
    return type(module).__name__ not in ("Module", "ModuleDict", "Layer", "LayerDict")
