"""Has one module for each kind of finding. Each yields findings, and a sentence for whatever it could not test."""
