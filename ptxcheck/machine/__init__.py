"""The state of a running launch: warps, CTAs, memories, barriers and work in flight."""
