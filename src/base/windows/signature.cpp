#include "base/signature.hpp"

#include "base/windows/system.hpp"

// These need <windows.h>, and each other in this order.
// clang-format off
#include <wincrypt.h>
#include <wintrust.h>
#include <softpub.h>
#include <mscat.h>
// clang-format on

#include <algorithm>
#include <array>
#include <vector>

#include "base/format.hpp"
#include "base/platform.hpp"

namespace kiln {
namespace {

// Looked up on use: most processes never need these libraries, and an import could be met from the program's folder.
template <typename Function>
Function* function_of(const char* library_name, const char* name) {
  std::string ignored;
  void* const library = open_library(library_name, ignored);
  return library ? reinterpret_cast<Function*>(find_symbol(library, name)) : nullptr;
}
#define KILN_FIND(library, name) decltype(::name)* const name = function_of<decltype(::name)>(library, #name)

// Wine's WinVerifyTrust accepts a chain that does not.
bool leads_to_trusted_root(const CRYPT_PROVIDER_SGNR& signer) {
  constexpr DWORD kBroken =
      CERT_TRUST_IS_PARTIAL_CHAIN | CERT_TRUST_IS_UNTRUSTED_ROOT | CERT_TRUST_IS_NOT_SIGNATURE_VALID;
  return signer.csCertChain > 0 && signer.pChainContext &&
         (signer.pChainContext->TrustStatus.dwErrorStatus & kBroken) == 0;
}

class Verifier {
 public:
  Verifier(const std::wstring& path, HANDLE file) : path_(path), file_(file) {}

  bool is_available() const {
    return WinVerifyTrust && WTHelperProvDataFromStateData && WTHelperGetProvSignerFromChain && CertGetNameStringW &&
           CryptCATAdminAcquireContext && CryptCATAdminCalcHashFromFileHandle && CryptCATAdminEnumCatalogFromHash &&
           CryptCATCatalogInfoFromContext && CryptCATAdminReleaseContext;
  }

  void read_embedded_signature() {
    WINTRUST_FILE_INFO subject{sizeof subject, path_.c_str(), file_, nullptr};
    WINTRUST_DATA request{};
    request.dwUnionChoice = WTD_CHOICE_FILE;
    request.pFile = &subject;
    verify(request);
  }

  // Catalogs list files by SHA-256, and old ones by SHA-1.
  void read_catalogs() {
    HCATADMIN catalogs = nullptr;
    Hash hash;
    if (acquire_context_ && hash_file_ && acquire_context_(&catalogs, nullptr, L"SHA256", nullptr, 0)) {
      if (hash_file_(catalogs, file_, &hash.size, hash.bytes.data(), 0)) verify_listings(catalogs, hash);
      CryptCATAdminReleaseContext(catalogs, 0);
    }
    hash = {};
    if (CryptCATAdminAcquireContext(&catalogs, nullptr, 0)) {
      if (CryptCATAdminCalcHashFromFileHandle(file_, &hash.size, hash.bytes.data(), 0)) verify_listings(catalogs, hash);
      CryptCATAdminReleaseContext(catalogs, 0);
    }
  }

  const std::vector<std::string>& signers() const { return signers_; }  // of the valid signatures
  LONG failure() const { return failure_; }

 private:
  struct Hash {
    std::array<BYTE, 64> bytes{};
    DWORD size = 64;
  };

  void verify_listings(HCATADMIN catalogs, Hash& hash) {
    const std::wstring tag = to_system_text(
        join(std::span(hash.bytes).first(hash.size), "", [](BYTE byte) { return kiln::format("{:02X}", byte); }));
    // Each call releases the catalog before.
    for (HCATINFO catalog = CryptCATAdminEnumCatalogFromHash(catalogs, hash.bytes.data(), hash.size, 0, nullptr);
         catalog; catalog = CryptCATAdminEnumCatalogFromHash(catalogs, hash.bytes.data(), hash.size, 0, &catalog)) {
      CATALOG_INFO place{};
      place.cbStruct = sizeof place;
      if (!CryptCATCatalogInfoFromContext(catalog, &place, 0)) continue;
      // WINTRUST_CATALOG_INFO as it is since Windows 8. MinGW's lacks the last member, which SHA-256 needs.
      struct {
        DWORD size;
        DWORD version;
        const wchar_t* catalog_path;
        const wchar_t* tag;
        const wchar_t* path;
        HANDLE file;
        BYTE* hash;
        DWORD hash_size;
        const void* context;
        HCATADMIN catalogs;
      } subject{sizeof subject, 0,       place.wszCatalogFile, tag.c_str(),
                path_.c_str(),  file_,   hash.bytes.data(),    hash.size,
                nullptr,        catalogs};
      WINTRUST_DATA request{};
      request.dwUnionChoice = WTD_CHOICE_CATALOG;
      request.pCatalog = reinterpret_cast<WINTRUST_CATALOG_INFO*>(&subject);
      verify(request);
    }
  }

  void verify(WINTRUST_DATA request) {
    GUID authenticode = WINTRUST_ACTION_GENERIC_VERIFY_V2;
    const auto no_window = static_cast<HWND>(INVALID_HANDLE_VALUE);
    request.cbStruct = sizeof request;
    request.dwUIChoice = WTD_UI_NONE;
    request.fdwRevocationChecks = WTD_REVOKE_NONE;
    request.dwProvFlags = WTD_REVOCATION_CHECK_NONE | WTD_CACHE_ONLY_URL_RETRIEVAL;
    request.dwStateAction = WTD_STATEACTION_VERIFY;
    const LONG verdict = WinVerifyTrust(no_window, &authenticode, &request);
    CRYPT_PROVIDER_DATA* const state = verdict == 0 ? WTHelperProvDataFromStateData(request.hWVTStateData) : nullptr;
    const CRYPT_PROVIDER_SGNR* const signer = state ? WTHelperGetProvSignerFromChain(state, 0, FALSE, 0) : nullptr;
    if (signer && leads_to_trusted_root(*signer)) {
      std::array<wchar_t, 256> name{};
      CertGetNameStringW(signer->pasCertChain[0].pCert, CERT_NAME_ATTR_TYPE, 0, const_cast<char*>(szOID_COMMON_NAME),
                         name.data(), static_cast<DWORD>(name.size()));
      signers_.push_back(from_system_text(name.data()));
    } else if (failure_ == TRUST_E_NOSIGNATURE) {
      failure_ = verdict != 0 ? verdict : CERT_E_CHAINING;
    }
    request.dwStateAction = WTD_STATEACTION_CLOSE;
    WinVerifyTrust(no_window, &authenticode, &request);
  }

  KILN_FIND("wintrust.dll", WinVerifyTrust);
  KILN_FIND("wintrust.dll", WTHelperProvDataFromStateData);
  KILN_FIND("wintrust.dll", WTHelperGetProvSignerFromChain);
  KILN_FIND("wintrust.dll", CryptCATAdminAcquireContext);
  KILN_FIND("wintrust.dll", CryptCATAdminCalcHashFromFileHandle);
  KILN_FIND("wintrust.dll", CryptCATAdminEnumCatalogFromHash);
  KILN_FIND("wintrust.dll", CryptCATCatalogInfoFromContext);
  KILN_FIND("wintrust.dll", CryptCATAdminReleaseContext);
  KILN_FIND("crypt32.dll", CertGetNameStringW);
  // MinGW does not declare these two.
  using AcquireContext = BOOL WINAPI(HCATADMIN*, const GUID*, const wchar_t* algorithm, const void* policy, DWORD);
  using HashFile = BOOL WINAPI(HCATADMIN, HANDLE, DWORD* size, BYTE* hash, DWORD);
  AcquireContext* const acquire_context_ = function_of<AcquireContext>("wintrust.dll", "CryptCATAdminAcquireContext2");
  HashFile* const hash_file_ = function_of<HashFile>("wintrust.dll", "CryptCATAdminCalcHashFromFileHandle2");

  const std::wstring& path_;
  HANDLE file_;
  std::vector<std::string> signers_;
  LONG failure_ = TRUST_E_NOSIGNATURE;
};

// Empty if it is properly signed.
std::string why_not_signed(const std::wstring& path, HANDLE file, std::span<const std::string_view> wanted) {
  Verifier verifier(path, file);
  if (!verifier.is_available()) return "this system cannot check signatures";
  const auto is_signed = [&] {
    return std::ranges::find_first_of(verifier.signers(), wanted) != verifier.signers().end();
  };
  verifier.read_embedded_signature();
  if (!is_signed()) verifier.read_catalogs();
  if (is_signed()) return "";
  if (!verifier.signers().empty())
    return kiln::format("it is signed by {}, not by {}", join(verifier.signers(), " and "), join(wanted, " or "));
  if (verifier.failure() == TRUST_E_NOSIGNATURE) return "it is not signed";
  return kiln::format("its signature is not valid; Windows error {:#x}", static_cast<uint32_t>(verifier.failure()));
}

}  // namespace

void* open_signed_library(const std::string& name_or_path, std::span<const std::string_view> signers,
                          std::string& reason) {
  const std::string path = library_path(name_or_path);
  const std::wstring wide = system_path(path);
  // While it is open so, nobody can change or rename the file.
  const OwnedHandle file = open_handle(wide, GENERIC_READ, FILE_SHARE_READ, 0);
  const std::string problem = file ? why_not_signed(wide, file.get(), signers) : last_system_error();
  if (problem.empty()) return open_library(name_or_path, reason);
  reason = path + ": " + problem;
  return nullptr;
}

}  // namespace kiln
