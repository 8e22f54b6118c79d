"""Repeats the convergence study, and prints the tables of docs/convergence.md and docs/doctor.md.

python -m studies
"""

from studies import doctor, large_batch, translate, translate_momentum

for study in (translate_momentum, translate, large_batch, doctor):
    print(f"\n{study.__doc__.splitlines()[0]}", flush=True)
    study.main()
