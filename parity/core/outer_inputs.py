"""The inputs and upstream gradients of a whole model's embeddings and pooler, for targets and oracle."""

from collections.abc import Mapping

import numpy as np

from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.generate import two_segments
from bert_parity.parity.core.tensors import CHAIN, SEGMENTED, UNTYPED

TOKEN_TYPES = "embeddings.token_type.weight"


def token_types(whole: Fixture, case: str) -> np.ndarray:
    """Those of a run. A model that is given none must take zeros."""
    assert whole.tokens is not None
    own = whole.tokens.token_type_ids
    return {CHAIN: own, UNTYPED: np.zeros_like(own), SEGMENTED: two_segments(whole.config, whole.mask)}[case]


def looked_up(whole: Fixture, embedded: Mapping[str, bool], case: str) -> dict[str, np.ndarray]:
    """The rows that a correct model picks from each table. `embedded` is from its trace's header."""
    assert whole.tokens is not None
    tables = (table for table in whole.architecture.tables if table.weight != TOKEN_TYPES)
    ids = {table.name.removeprefix("embeddings."): whole.tokens.ids_for(table) for table in tables}
    if embedded.get("token_type"):
        ids["token_type"] = token_types(whole, case) * embedded.get("token_type_ids", False)
    return ids


def embedding_upstream(whole: Fixture, embedded: Mapping[str, bool]) -> np.ndarray:
    """The gradient of the embeddings' output: none where a model may rightly take a row for padding."""
    assert whole.tokens is not None
    pad = whole.config.pad_token_id
    counted = (whole.mask == 1) & (whole.tokens.input_ids != pad)
    if embedded.get("given_positions"):  # They start at 0, and RoBERTa's table has a padding row.
        counted &= whole.tokens.position_ids > max(1, pad)
    return whole.output_gradient * counted[:, :, None]


def pooler_upstream(whole: Fixture) -> np.ndarray:
    return whole.output_gradient[:, 0] * (whole.mask[:, :1] == 1)
