"""The domain-independent core: the protocols of a closed loop, its rollout, array trees and devices."""
