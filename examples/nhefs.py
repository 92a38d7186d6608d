"""Estimate for whom a small decrease or increase in smoking leads to weight gain.

The data are from the NHANES I Epidemiologic Follow-up Study (US National Center for Health
Statistics), as prepared by Hernán and Robins for "Causal Inference: What If". This example
demonstrates the method and is not health advice.
"""

from causaldata import nhefs_complete

import jaxpolicy as jp

smokers = nhefs_complete.load_pandas().data.query("smokeintensity <= 25")

report = jp.learn_policy(
    smokers,
    outcome="wt82_71",  # kilograms gained from 1971 to 1982
    treatment="smkintensity82_71",  # change in cigarettes a day
    covariates=[
        *["sex", "race", "age", "education", "exercise", "active"],
        *["smokeintensity", "smokeyrs", "wt71"],
    ],
    cost=0.02,
    min_leaf_size=50,
)
print(report)
