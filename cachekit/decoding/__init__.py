"""From a prompt to tokens: prefill, the state that it hands over, and the decode loop."""
