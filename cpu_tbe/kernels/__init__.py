"""Native code: pooling, the driver that feeds it, row scatter and dense layers."""
