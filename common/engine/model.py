"""The one forward pass, from any layer, with places to intervene."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import psutil
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..components import Shape
from .anatomy import Anatomy
from .divergence import divergence
from .edits import Edit, Probe, Recorder, Rows, Run, Site, tail
from .linear import Anchor
from .packing import Pack, Tokens, packs, pad

# Beyond this, a pass on a CPU only falls out of cache.
_CPU_ROWS = 800


class Engine:
    def __init__(self, anatomy: Anatomy) -> None:
        self.anatomy, self.layers, self.device = anatomy, anatomy.layers, anatomy.device
        cfg = anatomy.bridge.cfg
        mlps = any(layer.experts or "out" in layer.linears for layer in self.layers)
        self.shape = Shape(len(self.layers), cfg.n_heads, cfg.d_model, anatomy.parallel, mlps)
        self.d_head = len(self.layers[0].linears["q"].weight) // cfg.n_heads
        self.n_kv_heads = len(self.layers[0].linears["k"].weight) // self.d_head
        self.n_ctx: int = cfg.n_ctx
        self.n_vocab = len(anatomy.unembed.weight)
        self.fast = anatomy.unembed.fast  # the precision of differences and gradients
        weights = [linear.weight for layer in self.layers for linear in layer.linears.values()]
        self.anchor_bytes_per_row = 4 * sum(sum(weight.shape) for weight in weights)
        self.max_rows = self._rows_that_fit()
        self.cache_bytes = self._room_to_cache()  # for one entry of the cache
        self.kept_packs = 2  # full ones, whose clean runs wait there for the next unit
        self.cache: dict[str, dict[Any, Any]] = {}  # for callers; dropping it changes no result

    def _rows_that_fit(self) -> int:
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            free, _ = torch.cuda.mem_get_info(self.device)
        else:
            free = psutil.virtual_memory().available
        # Anchors, what autograd saves and donors take about as much each; leave as much again.
        rows = max(1, free // (6 * self.anchor_bytes_per_row))
        # Round down, so that a small change in free memory does not change the packs.
        return 2 ** (rows.bit_length() - 1) if on_gpu or rows < _CPU_ROWS else _CPU_ROWS

    def _room_to_cache(self) -> int:
        """A CPU shares its memory with the user's other work."""
        if self.device.type == "cuda":
            return max(1 << 30, self.max_rows * self.anchor_bytes_per_row)
        return 2 << 30 if psutil.virtual_memory().total > 12 << 30 else 1 << 30

    def packs(
        self,
        sequences: Sequence[Tokens],
        settled: Sequence[int] | None = None,
        groups: Sequence[int] | None = None,
        cost: int = 1,
        read: Sequence[int] | None = None,
    ) -> list[Pack]:
        """`cost` is the memory that the caller needs for a row, in usual rows."""
        return packs(sequences, max(1, self.max_rows // cost), self.device, settled, groups, read)

    def bytes_of_run(self, pack: Pack, first_layer: int = 0) -> int:
        """Its anchors, and the two rows of the vocabulary that a KL adds for each answer row."""
        row = self.anchor_bytes_per_row * (1 - first_layer / len(self.layers))
        return int(pack.n_rows * row) + pack.n_answers * 2 * 4 * self.n_vocab

    def embed(self, pack: Pack, sequences: Sequence[Tokens]) -> Rows:
        """The live rows' embeddings, for other prompts of the pack's lengths."""
        tokens = torch.tensor(pad(sequences), device=self.device)
        return pack.to_rows(self.anatomy.embed(tokens), pack.n_live)

    @torch.no_grad()
    def record(self, pack: Pack, anchors: bool = True, rough: bool = False) -> Run:
        """A `rough` run has all its products in `fast` precision. Passes around it still share its
        rounding, so they measure a change exactly, in a model that is very slightly another."""
        run = Run(pack, rough)
        embeddings = pack.to_rows(self.anatomy.embed(pack.tokens), pack.n_rows)
        run.hidden = self._forward(run, embeddings, Recorder(run, anchors), {})
        return run

    @torch.no_grad()
    def outputs_on(self, run: Run, sequences: Sequence[Tokens]) -> dict[Site, Rows]:
        """`Run.outputs` for other prompts of the same lengths, computed around `run`."""
        other = Run(run.pack)
        self.rerun(run, Recorder(other, anchors=False), self.embed(run.pack, sequences))
        return other.outputs

    def rerun(
        self, run: Run, edit: Edit, embeddings: Rows | None = None
    ) -> Float[Tensor, "run answer d"]:
        """The final hidden state at each answer row, under `edit`."""
        if embeddings is None:
            return self._forward(run, run.residuals[edit.first_layer], edit, run.anchors)
        # Between two tokens, what the first layer rounds off can move a gradient by a tenth.
        anchors = {site: anchor for site, anchor in run.anchors.items() if site[0] > 0}
        return self._forward(run, embeddings, edit, anchors)

    def _forward(self, run: Run, x: Rows, edit: Edit, anchors: dict[Site, Anchor]) -> Tensor:
        unchanged = isinstance(edit, Probe) and x is run.residuals[edit.first_layer]

        def project(index: int, name: str, x: Rows) -> Rows:
            anchor, linear = anchors.get((index, name)), self.layers[index].linears[name]
            if anchor:  # if nothing has changed the product is known, and only its graph is wanted
                n_rows = x.shape[1]
                anchor = x if unchanged else tail(anchor[0], n_rows), tail(anchor[1], n_rows)
            y = linear.rough(x) if run.rough and not anchor else linear(x, anchor)
            return edit.project((index, name), x, y)

        def attention(index: int, source: Rows, n_rows: int) -> Rows:
            if (index, "q") in anchors and source is run.residuals.get(index):
                inputs = [anchors[index, name][0] for name in "qkv"]  # nothing has changed so far
            else:
                normed = self.layers[index].attention_norm(source)
                placed = self._with_positions(run.pack, normed)
                inputs = [tail(placed, n_rows), placed, normed]
            q, k, v = (project(index, name, each) for name, each in zip("qkv", inputs))
            if all(_is_output(anchors.get((index, n)), y) for n, y in zip("qkv", (q, k, v))):
                return anchors[index, "o"][0]
            k, v = self._all_rows(run, (index, "k"), k), self._all_rows(run, (index, "v"), v)
            return self._attend(index, run.pack, q, k, v)

        # Past the last attention that is computed, no other row can reach an answer.
        attending = (i for i in range(len(self.layers)) if (i, "heads") not in edit.replaced)
        last = max(attending, default=0)
        for index, layer in list(enumerate(self.layers))[edit.first_layer :]:
            n_rows = run.pack.n_answers if index >= last else x.shape[1]
            if (heads := edit.replaced.get((index, "heads"))) is None:
                heads = attention(index, edit.read((index, "attention"), x), n_rows)
                heads = edit.write((index, "heads"), heads)
            before = tail(x, n_rows)
            x = layer.add("heads", before, project(index, "o", tail(heads, n_rows)))
            if self.shape.mlps:
                if (mlp := edit.replaced.get((index, "mlp"))) is None:
                    source = edit.read((index, "mlp"), before if self.shape.parallel else x)
                    mlp = layer.mlp(layer.mlp_norm(source), partial(project, index))
                    mlp = edit.write((index, "mlp"), mlp)
                x = layer.add("mlp", x, tail(mlp, n_rows))
        return self.anatomy.final_norm(edit.read((len(self.layers), "logits"), x))

    def streams(self, outputs: dict[Site, Rows]) -> dict[Site, Rows]:
        """The stream at each place that reads it, if the writers put out `outputs`."""
        x, streams = outputs[0, "input"], {}
        for index, layer in enumerate(self.layers):
            streams[index, "attention"] = x
            attention = layer.linears["o"](outputs[index, "heads"])
            before = tail(x, attention.shape[1])
            x = layer.add("heads", before, attention)
            if self.shape.mlps:
                streams[index, "mlp"] = before if self.shape.parallel else x
                x = layer.add("mlp", x, outputs[index, "mlp"])
        return streams | {(len(self.layers), "logits"): x}

    def _with_positions(self, pack: Pack, normed: Rows) -> Rows:
        table = self.anatomy.query_positions
        return normed if table is None else normed + table[pack.position_of[-normed.shape[1] :]]

    def _all_rows(self, run: Run, site: Site, live: Rows) -> Rows:
        """Keys or values, with those of the settled rows put back in front."""
        if live.shape[1] == run.pack.n_rows:
            return live
        known = run.settled[site]
        known = known if known.shape[-1] == live.shape[-1] else self.ungroup(known)
        return torch.cat([known.expand(len(live), -1, -1), live], dim=1)

    def _attend(self, index: int, pack: Pack, q: Rows, k: Rows, v: Rows) -> Rows:
        group = self.shape.n_heads // self.n_kv_heads
        if group > 1 and k.shape[-1] == q.shape[-1]:
            # Each query head brings a key and value of its own, which grouped attention cannot
            # take at once: run it once for each member of a group.
            def member(x: Rows, i: int) -> Rows:
                return x.unflatten(-1, (-1, group, self.d_head))[..., i, :]

            passes = (
                self._attend(index, pack, q, member(k, i).flatten(2), member(v, i).flatten(2))
                for i in range(group)
            )
            return torch.stack([member(z, i) for i, z in enumerate(passes)], dim=-2).flatten(2)
        runs = max(len(q), len(k), len(v))
        grids = (pack.to_grid(x.expand(runs, -1, -1)) for x in (q, k, v))
        return pack.to_rows(self.anatomy.attend(index, *grids), q.shape[1])

    def ungroup(self, kv: Float[Tensor, "... kv_head*d_head"]) -> Float[Tensor, "... head*d_head"]:
        """Keys or values, repeated for each query head that reads them."""
        heads = kv.unflatten(-1, (-1, self.d_head))
        group = self.shape.n_heads // heads.shape[-2]
        return kv if group == 1 else heads.repeat_interleave(group, dim=-2).flatten(-2)

    def logits(
        self, run: Run, hidden: Float[Tensor, "run answer d"]
    ) -> Float[Tensor, "run answer vocab"]:
        """Up to a shift common to the whole vocabulary."""
        unembed = self.anatomy.unembed
        if "logits" not in run.vocabulary:
            run.vocabulary["logits"] = (unembed.rough if run.rough else unembed)(run.hidden)
        return self._cap(unembed(hidden, (run.hidden, run.vocabulary["logits"])))

    def logit_changes(
        self, run: Run, hidden: Float[Tensor, "run answer d"]
    ) -> Float[Tensor, "run answer vocab"]:
        """`logits` less those of the run itself."""
        if self.anatomy.logit_cap:
            return self.logits(run, hidden) - self.logits(run, run.hidden)
        return self.anatomy.unembed.rough(hidden - run.hidden, bias=False)

    def divergence(
        self,
        run: Run,
        changes: Float[Tensor, "run answer vocab"],
        tokens: Int[Tensor, "answer"] | None = None,
    ) -> Float[Tensor, "run answer"]:
        """The KL from the run's own output or, given `tokens`, what their log-probabilities lose.

        It overwrites the `changes` of the logits.
        """
        logits = self.logits(run, run.hidden)
        if "p" not in run.vocabulary:
            run.vocabulary["p"] = logits.softmax(-1)
        return divergence(logits, run.vocabulary["p"], changes, tokens)

    def logits_of(
        self, hidden: Float[Tensor, "run answer d"], tokens: Int[Tensor, "answer token"]
    ) -> Float[Tensor, "run answer token"]:
        unembed = self.anatomy.unembed
        logits = (hidden[:, :, None] * unembed.weight[tokens]).sum(-1)
        return self._cap(logits if unembed.bias is None else logits + unembed.bias[tokens])

    def _cap(self, logits: Tensor) -> Tensor:
        cap = self.anatomy.logit_cap
        return cap * torch.tanh(logits / cap) if cap else logits


def _is_output(anchor: Anchor | None, y: Tensor) -> bool:
    """Whether y is the very tensor of the run, with no gradient to pass on."""
    if anchor is None or y.requires_grad:
        return False
    return (y.data_ptr(), y.shape) == (anchor[1].data_ptr(), anchor[1].shape)
