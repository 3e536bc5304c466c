"""The judgments lens: do models get the same things right and wrong as people, experts or novices?"""
