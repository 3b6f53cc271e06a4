"""Frozen, validated configs, their presets, and key=value overrides."""
