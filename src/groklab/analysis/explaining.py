"""The figures behind `explain`: what applies to a run, and a note on what does not."""

from collections.abc import Iterator

import numpy as np

from groklab.analysis import circuit
from groklab.analysis.circuit import Figures
from groklab.networks.basis import NO_BASIS, Basis, basis_of
from groklab.networks.fourier import LogitWaves
from groklab.networks.measures import effective_rank, layer_norms
from groklab.networks.network import Network, forward_of
from groklab.runs.run import Run

DENSE_SHARE = 0.5  # with more key frequencies than this share of all, the circuit is not sparse


def measures_for(net: Network) -> list[str]:
    """Those that its page draws against the step."""
    if not basis_of(forward_of(net).config.task):
        return ["effective_rank"]
    return ["restricted_loss", "excluded_loss"] + ["fourier_sparsity"] * bool(
        forward_of(net).embeddings
    )


def _in_basis(net: Network, basis: Basis) -> Figures:
    waves, has_embedding = LogitWaves(net), bool(forward_of(net).embeddings)
    return {
        "basis": {
            "operation": "product" if basis.generator else "sum",
            "order": basis.order,
            "generator": basis.generator,
            "coefficients": list(basis.coefficients),
        },
        "key_frequencies": waves.key_frequencies(),
        "logit_shares": waves.shares().tolist(),
        "embedding_shares": circuit.embedding_shares(net, basis).tolist() if has_embedding else [],
        "ablations": circuit.ablations(net, basis, waves),
        "chance": float(np.bincount(basis.classes).max() / basis.order),
        "neurons": circuit.neurons(net, basis),
    }


def _notes(run: Run, net: Network, found: Figures) -> Iterator[str]:
    if not net.matches_trace:
        yield "The replay did not match the stored trace, so this is a similar run's network."
    if run.t_gen is None:
        yield "The run did not generalise, so there is no finished circuit and no third phase."
    elif not found["phases"]:
        yield "The run generalised about as soon as it fitted its training rows: it did not grok."
    if not (basis := found["basis"]):
        yield NO_BASIS
        return
    if basis["generator"]:
        yield (
            f"Tokens are ordered as the powers of {basis['generator']}, which turns the product "
            "into a sum. Rows with a 0 are left out of the spectra and the ablations."
        )
    if len(found["key_frequencies"]) > DENSE_SHARE * len(found["logit_shares"]):
        yield "Most frequencies are key ones: the circuit is not sparse, and ablations say little."
    if not any(row["of"] == "logits" for row in found["ablations"]):
        yield "The logits are not ablated, since that says little below 90% test accuracy."
    if not found["embedding_shares"]:
        yield "No embedding was found. Make it an nn.Embedding, or put emb in its name."
    if not found["neurons"]:
        yield "Neurons are left out. They need a module such as nn.ReLU, and 10⁸ values at most."


def explanation(run: Run, net: Network) -> Figures:
    basis, ranks = basis_of(forward_of(net).config.task), effective_rank(net)
    found: Figures = {"id": run.id, "step": net.step, "matches_trace": net.matches_trace}
    found |= net.evaluate() | {
        "t_mem": run.t_mem,
        "t_gen": run.t_gen,
        "phases": circuit.phases(run),
    }
    found |= dict.fromkeys(("basis", "chance", "neurons"))
    found |= {
        key: [] for key in ("key_frequencies", "logit_shares", "embedding_shares", "ablations")
    }
    found |= _in_basis(net, basis) if basis else {}
    found["layers"] = [
        {"name": name, "norm": norm, "effective_rank": ranks.get(name)}
        for name, norm in layer_norms(net).items()
    ]
    return found | {"notes": list(_notes(run, net, found))}
