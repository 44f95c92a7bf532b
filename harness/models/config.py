"""Reads a `config.json`: the keys that families share, and what a family must say of itself."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar

import pydantic
from pydantic import NonNegativeInt, PositiveFloat

from harness.common.errors import InputError
from harness.models.architecture import UNLIMITED, Architecture
from harness.models.gguf_architectures import Gguf
from harness.models.rope import Rope
from harness.models.routing import Routing
from harness.models.sublayers import Layer

_MOST_EXPERTS = 2**17  # Over all layers.
_LARGEST_ROPE_SETTING = 1e30

Count = Annotated[int, pydantic.Field(gt=0, le=4096)]
Size = Annotated[int, pydantic.Field(gt=0, le=2**18)]

# Keys that change the maths in some model, with the values that leave it alone. Unless a family's `defaults` has such a
# key, any other value is refused.
NEUTRAL: Mapping[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "no_rope_layers": ([],),
    "sliding_window": (),
    "attention_chunk_size": (),
    "dual_chunk_attention_config": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "clip_qkv": (),
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "attention_multiplier": (),
    "logits_scaling": (1,),
    "logit_scale": (1,),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([],),
    "shared_expert_intermediate_size": (0,),
    "shared_intermediate_size": (0,),
    "n_shared_experts": (0,),
    "first_k_dense_replace": (0,),
    "use_qk_norm": (False,),
    "per_layer_config": ({},),
}


def unsupported(key: str, value: object) -> InputError:
    """Returns the error for a setting that harness has no maths for."""
    return InputError(f"The model's config.json has {key} = {value!r}, which harness cannot run. Choose another model.")


class Config(pydantic.BaseModel):
    """The checked keys of a `config.json`. A family with keys of its own adds them in a subclass."""

    model_config = pydantic.ConfigDict(allow_inf_nan=False, defer_build=True)  # A process uses one family's.
    scales_queries: ClassVar[bool] = False  # Whether the family obeys RoPE's `llama_4_scaling_beta`.

    num_hidden_layers: Count
    hidden_size: Size
    num_attention_heads: Count
    intermediate_size: Size
    vocab_size: int = pydantic.Field(gt=0, le=2**22)
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False

    num_local_experts: int = pydantic.Field(default=0, ge=0, le=4096)
    num_experts_per_tok: NonNegativeInt = 0
    norm_topk_prob: bool = True

    use_sliding_window: bool = True
    sliding_window: NonNegativeInt | None = None
    layer_types: list[str] | None = None

    attention_multiplier: float | None = None
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: PositiveFloat = 1.0
    final_logit_softcapping: PositiveFloat | None = None

    # `Rope` checks these.
    rope_scaling: Any = None
    rope_parameters: Any = None
    rope_theta: Any = 1e4
    max_position_embeddings: Any = 2048
    original_max_position_embeddings: Any = None
    partial_rotary_factor: Any = None  # None in a family that has no partial RoPE.

    dtype: Any = pydantic.Field(default=None, validation_alias=pydantic.AliasChoices("dtype", "torch_dtype"))

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def slides(self, layer: int) -> bool:
        """Says whether a layer has the sliding window, if there is one and the config has no `layer_types`."""
        return True

    def rope(self) -> Rope:
        """Returns the model's RoPE. Older configs have `rope_scaling` where newer ones have `rope_parameters`."""
        return self.read_rope(self.rope_scaling or self.rope_parameters, self.rope_theta)

    def rope_type(self, name: Any) -> Any:
        """Returns the `Rope.rope_type` that a config's name for a scaling stands for."""
        return name

    def read_rope(self, parameters: Any, theta: Any) -> Rope:
        """Checks one set of RoPE's parameters. `theta` is the base, unless they give their own."""
        if not isinstance(parameters or {}, dict):
            raise unsupported("rope_scaling", parameters)
        limit = self.max_position_embeddings
        given = {key: value for key, value in (parameters or {}).items() if value is not None}
        given["rope_type"] = self.rope_type(given.get("rope_type", given.pop("type", "default")))
        share = given.setdefault("partial_rotary_factor", self.partial_rotary_factor or 1)
        if share != 1 and self.partial_rotary_factor is None:  # transformers 5 saves it among these.
            raise unsupported("partial_rotary_factor", share)
        if given.get("llama_4_scaling_beta") and not self.scales_queries:
            raise unsupported("llama_4_scaling_beta", given["llama_4_scaling_beta"])
        if self.original_max_position_embeddings is not None:
            given["original_max_position_embeddings"] = self.original_max_position_embeddings
        defaults = {"rope_theta": theta, "original_max_position_embeddings": limit}
        rope = Rope.model_validate(defaults | given | {"max_position_embeddings": limit})
        channels = rope.rotated_channels(self.head_size)
        pairs = -(-channels // 2)
        if not pairs or (channels % 2 and rope.rope_type == "yarn"):
            raise unsupported("partial_rotary_factor", share)
        for key, value in rope:
            if isinstance(value, float) and not abs(value) < _LARGEST_ROPE_SETTING:
                raise unsupported(key, value)
            if isinstance(value, tuple) and rope.rope_type == "longrope" and len(value) not in (1, pairs):
                raise InputError(f"The model's config.json needs {pairs} numbers in {key}. Restore the file.")
        return rope

    def sliding_layers(self, family: "Family") -> list[bool]:
        """Says of each layer whether it has the sliding window."""
        has_window = bool(self.use_sliding_window and self.sliding_window)
        implied = [has_window and self.slides(layer) for layer in range(self.num_hidden_layers)]
        if not self.layer_types:
            return implied
        listed = [kind == "sliding_attention" for kind in self.layer_types]
        allowed = {"full_attention", "sliding_attention"} if has_window else {"full_attention"}
        is_obeyed = listed == implied or ("layer_types" in family.defaults and len(listed) == len(implied))
        if set(self.layer_types) - allowed or not is_obeyed:
            raise unsupported("layer_types", self.layer_types)
        return listed

    def architecture(self, family: "Family") -> Architecture:
        """Returns the model's shapes and constants. A subclass can change the result with `dataclasses.replace`."""
        kv_heads = self.num_key_value_heads or self.num_attention_heads
        if self.num_attention_heads % kv_heads:
            raise unsupported("num_key_value_heads", kv_heads)
        if self.head_size % 2 or not self.head_size:
            raise unsupported("head_dim", self.head_size)
        if family.has_experts and not 0 < self.num_experts_per_tok <= self.num_local_experts:
            raise unsupported("num_experts_per_tok", self.num_experts_per_tok)
        if (experts := self.num_hidden_layers * self.num_local_experts) > _MOST_EXPERTS:
            raise InputError(f"The model has {experts:,} experts in all, and the limit is {_MOST_EXPERTS:,}.")
        window = min(self.sliding_window or UNLIMITED, UNLIMITED)
        return Architecture(
            family=family.model_type,
            declare_layer=family.declare_layer,
            layers=self.num_hidden_layers,
            hidden=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=kv_heads,
            head_dim=self.head_size,
            mlp=self.intermediate_size,
            vocabulary=self.vocab_size,
            tied=self.tie_word_embeddings,
            norm_epsilon=self.rms_norm_eps,
            attention_scale=self.head_size**-0.5 if self.attention_multiplier is None else self.attention_multiplier,
            original_itemsize=4 if self.dtype == "float32" else 2,
            windows=tuple(window if slides else UNLIMITED for slides in self.sliding_layers(family)),
            rope=self.rope(),
            experts=self.num_local_experts,
            active_experts=self.num_experts_per_tok if family.has_experts else 0,
            routing=Routing(normalize=self.norm_topk_prob),
            attention_bias=self.attention_bias,
            mlp_bias=self.mlp_bias,
            embedding_scale=self.embedding_multiplier,
            residual_scale=self.residual_multiplier,
            logit_divisor=self.logits_scaling,
            logit_cap=self.final_logit_softcapping,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """A family of models. Every one that a module in `families/` holds is registered."""

    model_type: str  # As in `config.json`.
    declare_layer: Callable[[Architecture, int], Layer]
    # The optional keys that this family obeys, each with the default that transformers gives it.
    defaults: Mapping[str, Any]
    config: type[Config] = Config
    mlp_key: str = "intermediate_size"  # The key for `Architecture.mlp`, in a model with experts.
    gguf: Gguf | None = None  # Without one, llama.cpp cannot be the target.
    needs_bos: bool = False  # Whether its models write nonsense after a text that does not begin with BOS.
    has_unlisted_mtp: bool = False  # Whether its published checkpoints hold an MTP head that their config omits.

    @property
    def has_experts(self) -> bool:
        return "num_local_experts" in self.defaults

    @property
    def counts_shared_experts(self) -> bool:
        """Whether its config gives the shared MLP's size as a number of experts."""
        return "n_shared_experts" in self.defaults

    def mlp_settings(self, arch: Architecture) -> dict[str, int]:
        """Returns the keys of `config.json` that give a model's MLPs their inner sizes."""
        settings = {self.mlp_key if arch.experts else "intermediate_size": arch.mlp}
        if arch.dense_layers:
            settings["intermediate_size"] = arch.dense_mlp
        if arch.shared_mlp and not self.counts_shared_experts:
            key = "shared_expert_intermediate_size"
            settings[key if key in self.defaults else "intermediate_size"] = arch.shared_mlp
        return settings

    def read(self, config: Mapping[str, Any]) -> Architecture:
        """Returns a model's architecture. It refuses, by name, any key that asks for maths that the family lacks."""
        for key, neutral in NEUTRAL.items():
            if key not in self.defaults and config.get(key) not in (None, *neutral):
                raise unsupported(key, config[key])
        has_partial_rope = "partial_rotary_factor" in self.defaults
        values = {**self.defaults, **{k: v for k, v in config.items() if v is not None or k in self.defaults}}
        counts = (values[key] for key in ("n_routed_experts", "num_experts", "num_local_experts") if key in values)
        values["num_local_experts"] = next(counts) if self.has_experts else 0
        values["partial_rotary_factor"] = (values["partial_rotary_factor"] or 1) if has_partial_rope else None
        # In the families that have no such switch, transformers always does these.
        values |= {key: True for key in ("norm_topk_prob", "use_sliding_window") if key not in self.defaults}
        try:
            return self.config.model_validate(values).architecture(self)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            location = ["rope_scaling", *problem["loc"]] if error.title == "Rope" else problem["loc"]
            value = "" if isinstance(problem["input"], dict) else f" = {problem['input']!r}"
            cause = f"{'.'.join(map(str, location))}{value}: {problem['msg']}"
            raise InputError(f"The model's config.json is not supported: {cause}.") from None
