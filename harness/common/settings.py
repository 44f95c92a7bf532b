"""The base of settings that are part of workspace keys and reports."""

from typing import Any, ClassVar

import pydantic


class Settings(pydantic.BaseModel):
    """Frozen settings. Those in `left_out_if_default` are dumped only if they are set, so adding one changes no key."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    left_out_if_default: ClassVar[tuple[str, ...]] = ()

    @pydantic.model_serializer(mode="wrap")
    def _without_defaults(self, plain: pydantic.SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = type(self).model_fields
        usual = [name for name in self.left_out_if_default if getattr(self, name) == fields[name].default]
        return {name: value for name, value in plain(self).items() if name not in usual}
