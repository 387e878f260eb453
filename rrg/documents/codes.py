"""The codes that both standards carry. Each is (value, scheme, meaning), as pydicom's Code takes it."""

OBSERVATIONS = {
    "Enlarged Cardiomediastinum": ("363646005", "SCT", "Widened mediastinum"),
    "Cardiomegaly": ("8186001", "SCT", "Cardiomegaly"),  # pydicom's dictionary has another code under this name
    "Lung Opacity": ("112033", "DCM", "Abnormal opacity"),
    "Lung Lesion": ("52988006", "SCT", "Lesion"),
    "Edema": ("19242006", "SCT", "Pulmonary edema"),
    "Consolidation": ("95436008", "SCT", "Lung consolidation"),
    "Pneumonia": ("233604007", "SCT", "Pneumonia"),
    "Atelectasis": ("46621007", "SCT", "Atelectasis"),
    "Pneumothorax": ("36118008", "SCT", "Pneumothorax"),
    "Pleural Effusion": ("60046008", "SCT", "Pleural effusion"),
    "Pleural Other": ("301256004", "SCT", "Pleura finding"),
    "Fracture": ("125605004", "SCT", "Fracture of bone"),
    "Support Devices": ("397578001", "SCT", "Device in situ"),
}
SITES = {"Lung Lesion": ("39607008", "SCT", "Lung")}  # where the code above names none
TEXTS = {
    "report": ("111412", "DCM", "Narrative Summary"),
    "findings": ("121070", "DCM", "Findings"),
    "impression": ("121073", "DCM", "Impression"),
}
SUSPECTED = ("415684004", "SCT", "Suspected")  # in FINDING's place, as many readers would overlook a modifier
FINDING, PROBABILITY = ("121071", "DCM", "Finding"), ("122157", "DCM", "Probability")
