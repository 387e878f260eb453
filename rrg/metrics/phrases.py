"""The rule labeler's vocabulary, as regular expressions over lower-case words joined by single spaces.

Punctuation and hyphens are gone by then, and a slash reads "or". Each pattern matches whole words.
"""

# R2Gen's cleaning turns "atelectasis/scarring" into one word. These are told apart again.
SLASHED = r"atelectasis|scarring|scar|infiltrate|consolidation|pneumonia|effusion|edema|opacity|fibrosis|thickening"

# Phrases that state an observation by themselves.
FINDINGS = {
    "Enlarged Cardiomediastinum": r"mediastinal (?:mass|(?:lymph)?adenopathy|fullness|convexity|hematoma)",
    "Cardiomegaly": r"cardiomegaly",
    "Lung Opacity": (
        r"opaci\w+|infiltrat\w+|scar(?:s|ring)?|air ?space (?:disease|process)|ground ?glass"
        r"|interstitial (?:markings?|pattern|abnormalit\w+|changes?|lung (?:disease|markings))"
        r"|(?:increased?|prominent|coarse\w*)(?: in)?(?: \w+)? (?:lung|bronchovascular|reticular) markings"
        r"|reticular (?:markings|pattern)|reticulation|increased density"
    ),
    "Lung Lesion": (
        r"nodul(?:es?|arity)|nodular(?: \w+){0,3}? (?:densit|opaci)\w+|mass(?:es|like)?|tumou?rs?|neoplasms?"
        r"|carcinoma|cavity(?<!chest cavity)(?<!thoracic cavity)|metastas[ei]s|metastatic disease"
        r"|fibronodular(?! pleural)|(?:cavitary|lung|pulmonary|spiculated) lesions?"
    ),
    "Edema": r"o?edema|(?:heart|cardiac) failure|chf|(?:fluid|volume) overload",
    "Consolidation": r"consolidat\w+",
    "Pneumonia": r"pneumonias?|bronchopneumonia|infections?|infectious",
    "Atelectasis": r"atelecta\w+|collapsed?",
    "Pneumothorax": r"pneumothora\w+|hydropneumothorax|ptx|pleural air",
    "Pleural Effusion": r"(?:pleural )?effusions?|pleural fluid|hydrothorax",
    "Pleural Other": (
        r"(?:pleural|pleuro ?parenchymal|pleural ?parenchymal) (?:thickening(?: or scar\w*)?|scar\w*)"
        r"|fissural thickening|(?<!cystic )fibrosis|fibrothorax"
    ),
    "Fracture": r"fractur\w+",
    "Support Devices": (
        r"tubes?|catheters?|picc(?: line)?|pace ?makers?|pacers?|a?icd|defibrillator|port ?a ?cath|mediport|port"
        r"|ett|ngt|(?:central|venous|jugular|ij|subclavian|arterial|dialysis|support|monitoring) (?:lines?|sheath)"
        r"|lines(?= and tubes)|tracheostomy|drains?|pigtail|swan ?ganz|dobb?hoff|balloon pump|lvad"
        r"|(?:pacing|ventricular|atrial) (?:leads?|wires?)|devices?|stimulator|cannula|hardware|screws?"
        r"|valve prosthesis|prosthetic(?: \w+)? valve|(?<!scapular )tips?(?! of the (?:scapula|rib))"
    ),
}

# Congestion may or may not have become edema.
CONGESTION = r"(?:vascular|venous|pulmonary) (?:congestion|engorgement)"

# Parts that are a finding only by their size, which stands before or after them.
PARTS = {
    "Cardiomegaly": r"heart|cardiac(?= (?:sil|size|contour|shadow|enlarge|and ))",
    "Enlarged Cardiomediastinum": (
        r"(?:cardio ?)?mediastin(?:um|al)(?! (?:and hilar )?(?:lymph|node|adenop|clip|shift|drain|fat))"
    ),
}
_LARGE = r"enlarged|enlargement|widened|widening|wide|large|prominent|prominence|borderline|increased(?= in size)"
_NORMAL = r"normal|unremarkable"
_ELSEWHERE = r"(?:of )?(?:the )?(?:\w+ )?(?:pulm|aort|hil|interstit|vascul|pleur|effus|hernia|lymph|mass|opac|pneum)\w*"
_NEXT_SUBJECT = (
    r"with |but the |there |no |aorta is |(?:stable|unchanged) (?:and )?(?:the )?(?:heart|cardi|mediast|aort|lung|hil)"
)
SIZE_BEFORE = (
    rf"(?:(?<=there is )|(?<!is )(?<!are ))\b"
    rf"(?:(?P<large>{_LARGE}|increase in)(?: (?:of|the|size|upper|superior|right|left|cardiac and))*"
    rf"|(?:{_NORMAL})(?: (?:of|the|sized?|appear\w+|stable|heart|cardiac|silhouette|and))*) $"
)
SIZE_AFTER = (
    rf"(?: (?!{_NEXT_SUBJECT})\w+){{0,10}}? "
    # In "heart size stable, enlarged pulmonary arteries" the size is another part's. After a verb it is not.
    rf"(?:(?P<large>(?:is|are|appears?|remains?)(?: \w+ly| again| still)* (?:{_LARGE})|(?:{_LARGE})(?! {_ELSEWHERE}\b))"
    rf"|{_NORMAL})\b"
)

CLEAR_LUNGS = (
    r"(?:lungs?|lung fields)(?: (?:are|is|appears?|remains?|well|normally|grossly|both|and|\w*expanded|\w*inflated"
    r"|aerated))* clear(?! (?:of|except|aside|apart|other|with|but|air ?space)\b)|clear lungs?"
)

_SEEN = r"(?:seen|identified|present|visuali[sz]ed|visible|evident|appreciated|apparent|noted|demonstrated|detected)"
_IS = r"(?:is|are|was|were|has|have|would be)(?: (?:been|now|since|also|completely|essentially))*"

# What changes the status of findings nearby. At any one word the earlier entry wins.
CUES = {
    # Phrases that look like a finding or a cue and are neither.
    "ignore": (
        r"pericardial (?:effusions?|fluid)|(?:joint|shoulder) effusions?|mass effect|(?:soft tissue|subcutaneous) edema"
        r"|(?:vertebral(?: body)?|compression) collapse|granulomatous infection|heart borders?"
        r"|fractur\w+(?: \w+){0,5} (?:sternotomy|sternal wires?)|wires? (?:is |are )?fractur\w+"
        r"|(?:consistent|compatible) with(?: (?:the|a|patient ?s|known|history of))*|side port|with (?:and|or) without"
        rf"|not (?:\w+ )?{_SEEN} (?:previously|(?:on|in) (?:the )?(?:prior|previous|comparison|lateral|frontal))"
        rf"|not (?:as )?well {_SEEN}"
        r"|(?:partial|near|incomplete|almost|not)\w*(?: complete\w*| yet| fully)? (?:resolution|resolved)"
    ),
    # These end the reach of earlier cues. "No change in the effusion" states the effusion.
    "stop": (
        r"but|however|although|though|except|aside from|apart from|other than|besides|whereas|while|with|which"
        r"|there (?:is|are|has|have|remains?)|and the|findings(?= (?:are|is) )|impression"
        r"|after|following|status post|despite"
        r"|and(?=(?: \w+){1,3} (?:persists?|(?:is|are) (?:unchanged|stable|smaller|larger|improved))\b)"
        r"|(?:no|not|without)(?: \w+){0,3} (?:changed?|changes in|increased?(?= in)|decrease|improvement"
        r"|worsening(?= of)|progression)"
    ),
    "denies_previous": (
        rf"(?:not|no longer) (?:\w+ly )?{_SEEN}"
        rf"|{_IS} (?:resolved|removed|cleared|absent|discontinued|ruled out|excluded)"
        r"|(?:resolved|removed|absent|removal|unlikely|none|no)$|(?:is|are) unlikely"
    ),
    "hedges_previous": (
        r"(?:cannot|can not|not)(?: (?:be|\w+ly))* (?:excluded|ruled out)"
        r"|(?:should|must|could|may) (?:also )?be (?:considered|excluded)"
        rf"|{_IS} (?:possible|less likely|suspected|questioned|a (?:possibility|consideration))"
        rf"|{_IS} (?:difficult|hard) to exclude"
        r"|(?:may|might|could) (?:also )?be present|in the (?:appropriate|correct|right|proper) clinical \w+$"
    ),
    "hedges": (
        r"(?:it is )?(?:possibl[ey]|(?:difficult|hard|impossible) to (?:\w+ly )?exclude)|possibility|may|might|could"
        r"|(?:cannot|can not|not) (?:\w+ly )?(?:exclude|rule out)|question\w*|query|equivocal|differential|rule out|if"
        r"|(?:evaluat|assess|correlat)\w+(?: \w+)? for|history of|presum\w+|perhaps"
    ),
    # Unlike a hedge, these leave a denial standing: "no opacity concerning for pneumonia".
    "suspects": r"suspicious for|suspicion|suspect\w*|concern\w*|worrisome",
    "denies": (
        r"no|without|nor|neither|negative for|(?:free|clear|absence|resolution|removal|clearing) of|resolved"
        r"|rather than|clear(?= (?:focal )?air ?space)"
        r"|not (?:\w+ly )?(?:see|show|demonstrate|reveal|identify|suggest\w*|represent|have|due to|consistent with)"
    ),
    "either": r"or|andor|versus|vs",
}

# Straight after a finding, these open a new statement whose comma may have been cleaned away: "no edema mild opacity".
NEW_STATEMENT = r" (?:and )?(?:mild|minimal|small|moderate|trace|stable|unchanged|persistent|low|probable)\b"

# What narrows a denial. "No large effusion" leaves room for a small one, and "no new opacity" for an old one.
QUALIFIERS = {
    "left": r"left",
    "right": r"right",
    "upper": r"upper|apical|apex|apices",
    "lower": r"lower|\w*basilar|\w*basal|bases?",
    "large": r"large\w*|significant|sizeable|sizable|substantial|overt|frank|severe|tension",
    "acute": r"acute\w*|new|active",
    "displaced": r"displaced",
    "suspicious": r"suspicious|worrisome|noncalcified",
    "mass": r"mass(?:es)?",
    "nodule": r"nodul\w+",
    "interstitial": r"interstitial",
    "alveolar": r"alveolar",
    "rib": r"ribs?",
    "focal": r"focal|air ?space|infiltrat\w+|lobar|confluent",
}
BOTH_SIDES = r"bilateral\w*|bibas\w+|both"
NOT_FOCAL = r"diffuse\w*|interstitial|markings?|scar\w*|chronic|linear|streaky|band ?like"
# A denial with one of these concedes what the report states elsewhere.
THE_REST = r"other|otherwise|additional|further|remain(?:ing|der)|rest|elsewhere"
