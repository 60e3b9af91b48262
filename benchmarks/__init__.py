"""Speed and quality benchmarks. A speed ratio is valid only within one run."""
