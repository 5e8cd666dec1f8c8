//! TLS 1.3 with throw-away keys. It says nothing of who the other end is: `negotiation` proves that, for this session.

use std::io;
use std::net::Ipv4Addr;
use std::sync::{Arc, OnceLock};

use ring::signature::{Ed25519KeyPair, KeyPair};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::ring::{cipher_suite, sign};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ClientConnection, Connection, DigitallySignedStruct, Error};
use rustls::{ServerConfig, ServerConnection, SignatureScheme};

use crate::proof::Role;

type Configs = (Arc<ClientConfig>, Arc<ServerConfig>);

pub(crate) fn start(role: Role) -> io::Result<Connection> {
    static CONFIGS: OnceLock<Result<Configs, Error>> = OnceLock::new();
    let (client, server) = CONFIGS.get_or_init(configs).clone().map_err(io::Error::other)?;
    let connection = match role {
        Role::Dialler => ClientConnection::new(client, Ipv4Addr::UNSPECIFIED.into()).map(Connection::from),
        Role::Acceptor => ServerConnection::new(server).map(Connection::from),
    };
    connection.map_err(io::Error::other)
}

fn configs() -> Result<Configs, Error> {
    // The provider is named outright, since a program may link several.
    let cipher_suites = vec![cipher_suite::TLS13_AES_128_GCM_SHA256];
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but the other provider takes minutes to build")]
    let provider =
        Arc::new(rustls::crypto::CryptoProvider { cipher_suites, ..rustls::crypto::ring::default_provider() });
    let versions = [&rustls::version::TLS13];
    let client = ClientConfig::builder_with_provider(Arc::clone(&provider)).with_protocol_versions(&versions)?;
    let mut client = client.dangerous().with_custom_certificate_verifier(Arc::new(AnyKey)).with_no_client_auth();
    client.resumption = rustls::client::Resumption::disabled();

    let private = Ed25519KeyPair::generate_pkcs8(&ring::rand::SystemRandom::new());
    let private = private.map_err(|_| Error::FailedToGetRandomBytes)?;
    let pair = Ed25519KeyPair::from_pkcs8(private.as_ref()).map_err(|error| Error::General(error.to_string()))?;
    let public = CertificateDer::from(pair.public_key().as_ref().to_vec());
    let key = SingleCertAndKey::from(CertifiedKey::new(vec![public], sign::any_eddsa_type(&private.as_ref().into())?));
    let server = ServerConfig::builder_with_provider(provider).with_protocol_versions(&versions)?;
    let mut server = server.with_no_client_auth().with_cert_resolver(Arc::new(key));
    server.send_tls13_tickets = 0;
    Ok((client.into(), server.into()))
}

#[derive(Debug)]
struct AnyKey;

type Verified = Result<HandshakeSignatureValid, Error>;

impl ServerCertVerifier for AnyKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(&self, _: &[u8], _: &CertificateDer<'_>, _: &DigitallySignedStruct) -> Verified {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(&self, _: &[u8], _: &CertificateDer<'_>, _: &DigitallySignedStruct) -> Verified {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }
}
