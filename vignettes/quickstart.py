"""Ten-year risk of death in the flchain cohort."""

import survweight as sw

flchain = sw.datasets.load("flchain")
print(sw.ipcw_glm("Surv(futime, death) ~ age + sex + log(creatinine)", flchain, tau=3652))
