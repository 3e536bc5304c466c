"""The representation × knowledge grid: does accuracy come from the features, or from the examples?"""
