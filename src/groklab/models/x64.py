"""The switch for float64, which JAX moved out of `experimental` in 0.8."""

import jax
import jax.experimental

enable_x64 = vars(jax if hasattr(jax, "enable_x64") else jax.experimental)["enable_x64"]
