"""Synthetic radiographs and DICOM objects."""

import io

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid


def phantom(height=96, width=80):
    """A smooth, lopsided uint8 picture that spans 0 to 255, so that a flip, an inversion or a rescaling shows."""
    y, x = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    picture = np.exp(-((x - 0.35) ** 2 + (y - 0.6) ** 2) / 0.05) + 0.4 * x + 0.1 * np.sin(25 * y)
    return np.rint(255 * (picture - picture.min()) / np.ptp(picture)).astype(np.uint8)


def make_dicom(pixels, **attributes):
    """A PA chest CR that `save_as` writes as a valid file. All share one patient and study unless told otherwise.

    Attributes are set by keyword; None removes one.
    """
    dataset = Dataset()
    dataset.preamble = bytes(128)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.set_pixel_data(pixels, "RGB" if pixels.ndim == 3 else "MONOCHROME2", 8 * pixels.itemsize)
    defaults = {
        "SpecificCharacterSet": "ISO_IR 192",
        "SOPClassUID": uid.ComputedRadiographyImageStorage,
        "SOPInstanceUID": uid.generate_uid(),
        "PatientName": "Phantom^Chest",
        "PatientID": "PHANTOM-0001",
        "PatientBirthDate": "19700203",
        "PatientSex": "O",
        "StudyInstanceUID": "2.25.1234567890",
        "StudyDate": "20240506",
        "StudyTime": "070809",
        "StudyID": "1",
        "AccessionNumber": "ACC-0001",
        "ReferringPhysicianName": "",
        "SeriesInstanceUID": uid.generate_uid(),
        "SeriesNumber": 1,
        "InstanceNumber": 1,
        "Modality": "CR",
        "Manufacturer": "",
        "BodyPartExamined": "CHEST",
        "ViewPosition": "PA",
        "PatientOrientation": "",
    }
    for keyword, value in (defaults | attributes).items():
        if value is not None:
            setattr(dataset, keyword, value)
        elif keyword in dataset:
            delattr(dataset, keyword)
    dataset.file_meta.FileMetaInformationGroupLength = 0  # pydicom fills it in
    dataset.file_meta.FileMetaInformationVersion = b"\0\1"
    dataset.file_meta.MediaStorageSOPClassUID = dataset.get("SOPClassUID")
    dataset.file_meta.MediaStorageSOPInstanceUID = dataset.get("SOPInstanceUID")
    dataset.file_meta.ImplementationClassUID = uid.PYDICOM_IMPLEMENTATION_UID
    return dataset


def key_object(title, image):
    """A note on `image`, whose title is a DCM code."""
    name, item, reference = Dataset(), Dataset(), Dataset()
    name.CodeValue, name.CodingSchemeDesignator, name.CodeMeaning = title, "DCM", "Note"
    reference.ReferencedSOPClassUID, reference.ReferencedSOPInstanceUID = image.SOPClassUID, image.SOPInstanceUID
    item.RelationshipType, item.ValueType, item.ReferencedSOPSequence = "CONTAINS", "IMAGE", [reference]
    return make_dicom(
        phantom(8, 8),
        SOPClassUID=uid.KeyObjectSelectionDocumentStorage,
        Modality="KO",
        StudyInstanceUID=image.StudyInstanceUID,
        ConceptNameCodeSequence=[name],
        ContentSequence=[item],
        **dict.fromkeys(["PixelData", "Rows", "Columns"]),
    )


def presentation_state(image, flip="N", rotation=0):
    series, reference = Dataset(), Dataset()
    reference.ReferencedSOPClassUID, reference.ReferencedSOPInstanceUID = image.SOPClassUID, image.SOPInstanceUID
    series.SeriesInstanceUID, series.ReferencedImageSequence = image.SeriesInstanceUID, [reference]
    return make_dicom(
        phantom(8, 8),
        SOPClassUID=uid.GrayscaleSoftcopyPresentationStateStorage,
        Modality="PR",
        StudyInstanceUID=image.StudyInstanceUID,
        ReferencedSeriesSequence=[series],
        ImageHorizontalFlip=flip,
        ImageRotation=rotation,
        **dict.fromkeys(["PixelData", "Rows", "Columns"]),
    )


def dicom_bytes(dataset):
    file = io.BytesIO()
    dataset.save_as(file)
    return file.getvalue()
