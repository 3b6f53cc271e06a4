"""The switch for float64, which JAX moved out of `experimental` in 0.8."""

import jax
import jax.experimental

enable_x64 = getattr(jax, "enable_x64", None) or vars(jax.experimental)["enable_x64"]
