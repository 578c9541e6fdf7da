"""What callers use: `prefill`, states, `decode` and the prefix store."""
