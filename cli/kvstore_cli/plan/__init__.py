"""The arithmetic of `kvstore plan`. docs/plan.md has the rules."""
