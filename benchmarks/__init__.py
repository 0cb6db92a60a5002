"""Scripts that time openvocab beside a peer in one run. Run them from the checkout: python -m benchmarks.NAME"""
