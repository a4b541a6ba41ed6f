"""The manual's table of methods and ablations. Any arguments go on to `pyzsl compare`.

python bench/methods.py CUB --out results
"""

import sys

from pyzsl.cli import main

# After GCM-CF itself, which is the first row.
ROWS = [
    "k=1",
    "k=30",
    "margin=0",
    "contrastive_weight=0",
    "kl_weight=0",
    "critic_weight=10",
    "transductive=true",
    "gate=discriminant,k=1",
    "classifier=two-stage",
    "gate=joint,classifier=joint,k=1",
    "method=tf-vaegan",
    "method=tf-vaegan,margin=0",
    "method=tf-vaegan,gate=distance,classifier=two-stage",
    "method=tf-vaegan,gate=discriminant,classifier=two-stage",
    "method=tf-vaegan,gate=distance,classifier=distance,k=10",
    "method=tf-vaegan,transform=none",
    "method=tf-vaegan,feedback=none",
    "method=tf-vaegan,feedback=critic",
    "method=tf-vaegan,feedback_schedule=two-stage",
    "method=tf-vaegan,critic_weight=0",
    "method=tf-vaegan,vae_weight=0",
    "method=tf-vaegan,transductive=true",
    "method=f-vaegan-d2",
    "method=f-vaegan-d2,transductive=true",
    "method=f-clswgan",
    "method=f-clswgan-decoder",
]

if __name__ == "__main__":
    sys.argv[1:1] = ["compare", *(f"--row={row}" for row in ROWS)]
    main()
