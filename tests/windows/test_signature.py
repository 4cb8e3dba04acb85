"""KILN_REQUIRE_SIGNED_DRIVER, with the simulated driver in nvcuda.dll's place and an authority of the test's own."""

import shutil

import pytest

from support.engines import run_program

pytestmark = pytest.mark.skipif(not shutil.which("osslsigncode"), reason="needs osslsigncode")

NVIDIA, MICROSOFT = "NVIDIA Corporation", "Microsoft Windows Hardware Compatibility Publisher"
TRUSTING = """
    #include <stdio.h>
    #include <windows.h>
    void trust(void) {
      static BYTE der[4096];
      const DWORD size = fread(der, 1, sizeof der, fopen("trusted.der", "rb"));
      HCERTSTORE roots = CertOpenStore(
          CERT_STORE_PROV_SYSTEM_REGISTRY_W, 0, 0, CERT_SYSTEM_STORE_LOCAL_MACHINE, L"Root");
      if (!CertAddEncodedCertificateToStore(roots, X509_ASN_ENCODING, der, size, CERT_STORE_ADD_ALWAYS, 0)) exit(1);
      CertCloseStore(roots, 0);
    }"""


def make_certificate(folder, file, name, *flags):
    key = ["-newkey", "rsa:2048", "-nodes", "-keyout", f"{file}.key"]
    run_program("openssl", "req", "-x509", *key, "-subj", f"/CN={name}", "-out", f"{file}.pem", *flags, cwd=folder)


@pytest.fixture(scope="module")
def folder(wine, tmp_path_factory):
    """Holds two authorities, of which only Wine's prefix trusts one, and a driver to sign."""
    folder = tmp_path_factory.mktemp("signing")
    for authority in ("trusted", "unknown"):
        make_certificate(folder, authority, f"Kiln's tests, {authority}, {folder.parent.name}")
    run_program("openssl", "x509", "-in", "trusted.pem", "-outform", "der", "-out", "trusted.der", cwd=folder)
    helper = wine.compile_library(folder / "trust.dll", TRUSTING, "-lcrypt32")
    wine.run("ort_host", ("load=", helper), "call=trust", cwd=folder)
    run_program("x86_64-w64-mingw32-strip", "-o", folder / "unsigned.dll", wine.simulator)
    return folder


def signed(folder, signer, authority="trusted", file="unsigned.dll"):
    issuer = ["-CA", f"{authority}.pem", "-CAkey", f"{authority}.key"]
    purpose = ["-addext", "extendedKeyUsage=codeSigning", "-addext", "basicConstraints=CA:FALSE"]
    make_certificate(folder, "signer", signer, *issuer, *purpose)
    (result := folder / f"signed-{file}").unlink(missing_ok=True)
    run_program("osslsigncode", "sign", "-certs", "signer.pem", "-key", "signer.key", file, result, cwd=folder)
    return result


def verdict(wine, driver, expect=1, required=1):
    with wine.installed_driver(driver):
        return wine.run("kiln", "doctor", expect=expect, KILN_SIMULATE=None, KILN_REQUIRE_SIGNED_DRIVER=required).stdout


def test_an_unsigned_driver_is_refused_only_on_request(wine, folder):
    assert r"nvcuda.dll: it is not signed; KILN_REQUIRE_SIGNED_DRIVER is set" in verdict(wine, folder / "unsigned.dll")
    assert "compiles and runs" in verdict(wine, folder / "unsigned.dll", expect=0, required=0)


def test_simulating_is_no_way_around_it(wine):
    assert "kiln_sim.dll: it is not signed" in wine.run("kiln", "doctor", expect=1, KILN_REQUIRE_SIGNED_DRIVER=1).stdout


@pytest.mark.parametrize("signer", [NVIDIA, MICROSOFT])
def test_a_properly_signed_driver_is_used(wine, folder, signer):
    assert "compiles and runs" in verdict(wine, signed(folder, signer), expect=0)


def test_another_signer_is_refused(wine, folder):
    assert f"signed by {NVIDIA} Fans, not by {NVIDIA} or" in verdict(wine, signed(folder, f"{NVIDIA} Fans"))


def test_the_right_name_from_an_unknown_authority_is_refused(wine, folder):
    assert "signature is not valid" in verdict(wine, signed(folder, NVIDIA, "unknown"))


def test_a_driver_that_was_changed_after_signing_is_refused(wine, folder):
    driver = signed(folder, NVIDIA)
    driver.write_bytes(driver.read_bytes().replace(b"simulating", b"Simulating"))
    assert "signature is not valid" in verdict(wine, driver)
