"""As much of Orthanc's REST API as the bridge uses, in memory. Every study is stable at once."""

import io

import httpx
import pydicom
from fake_dicom import dicom_bytes

from rrg.bridge import connect
from rrg.imaging.header import text


def study_of(dataset):
    return f"{dataset.StudyInstanceUID}-{dataset.PatientID}"


def short_tags(dataset):
    return {
        f"{one.tag.group:04x},{one.tag.element:04x}": [*map(short_tags, one.value)]
        if one.VR == "SQ"
        else text(dataset, one.keyword)
        for one in dataset[:0x7FE00000]
    }


class FakeOrthanc:
    """A study's id is its UID and patient. Each instance is a series of its own, whose id is its UID and patient."""

    def __init__(self):
        self.client = connect("http://orthanc.invalid", transport=httpx.MockTransport(self.answer))
        self.before = lambda request: None  # may act first, or answer in the server's place
        self.clock = 0
        self.replace_database()

    def replace_database(self):
        self.instances, self.files, self.changes, self.last = {}, {}, [], 0

    def store(self, *datasets):
        for dataset in datasets:
            name = f"{dataset.SOPInstanceUID}-{dataset.PatientID}"
            if name not in self.instances:
                self.last, self.clock = self.last + 1, self.clock + 1
                self.instances[name], self.files[name] = dataset, f"{self.clock:08}"
                change = {"Seq": self.last, "ChangeType": "NewInstance", "ID": name}
                self.changes.append(change | {"Date": f"{self.clock:08}"})

    def delete(self, uid):
        """An instance or a study. As in Orthanc, its changes go with it, and none tells of that."""
        kept = self.instances.items()
        self.instances = {own: one for own, one in kept if uid not in (own, one.SOPInstanceUID, one.StudyInstanceUID)}
        self.changes = [change for change in self.changes if change["ID"] in self.instances]

    def drafts(self, study):
        return [one for one in self.instances.values() if (one.Modality, one.StudyInstanceUID) == ("SR", study)]

    def members(self, study):
        return [name for name, one in self.instances.items() if study_of(one) == study]

    def resource(self, name):
        """As an instance, a series and a study at once."""
        one = self.instances[name]
        tags = {keyword: one.get(keyword) for keyword in ("Modality", "Manufacturer", "StudyInstanceUID")}
        ids = {"ID": name, "ParentSeries": name, "FileUuid": self.files[name], "Series": self.members(study_of(one))}
        return ids | {"MainDicomTags": tags}

    def answer(self, request):
        if response := self.before(request):
            return response
        match request.method, *request.url.path.split("/")[1:]:
            case "GET", "changes" if "last" in request.url.params:
                body = {"Changes": self.changes[-1:], "Last": self.last}
            case "GET", "changes":
                later = [change for change in self.changes if change["Seq"] > int(request.url.params["since"])]
                page = later[: int(request.url.params["limit"])]
                body = {"Changes": page, "Done": page == later, "Last": page[-1]["Seq"] if page else self.last}
            case "POST", "tools", "lookup":
                uid, stored = request.content.decode(), self.instances.items()
                found = {name: "Instance" for name, one in stored if one.SOPInstanceUID == uid}
                found |= {study_of(one): "Study" for _, one in stored if one.StudyInstanceUID == uid}
                body = [{"ID": name, "Type": level} for name, level in found.items()]
            case "POST", "instances":
                self.store(dataset := pydicom.dcmread(io.BytesIO(request.content)))
                body = {"Status": "Success", "ID": f"{dataset.SOPInstanceUID}-{dataset.PatientID}"}
            case "DELETE", "instances", name:
                self.delete(name)
                body = {}
            case "GET", "instances", name, "file" if name in self.instances:
                content = dicom_bytes(self.instances[name])
                return httpx.Response(200, content=content, headers={"content-type": "application/dicom"})
            case "GET", "instances", name, *part if name in self.instances:
                body = short_tags(self.instances[name]) if part == ["tags"] else self.resource(name)
            case "GET", "studies", study, *part if self.members(study):
                body = list(map(self.resource, self.members(study))) if part else {"IsStable": True}
            case _:
                return httpx.Response(404)
        return httpx.Response(200, json=body)
